"""Symplectic integrators, all instances of one splitting routine."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rhmc_jax.core.arrays import matmul
from rhmc_jax.frames.base import Point

Evaluate = Callable[[Array], Point]


class Flow(Protocol):
    """A part of the dynamics that is solved exactly, as a pytree."""

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        """Position and momentum after `time`."""

    def kick(self, position: Array, gradient: Array, time: Array) -> Array:
        """The momentum gained in `time` from the force that `drift` leaves out."""


class Free(NamedTuple):
    """Motion in a straight line."""

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        return position + time * momentum, momentum

    def kick(self, position: Array, gradient: Array, time: Array) -> Array:
        return time * gradient


class Rotation(NamedTuple):
    """The flow of a standard normal (Casas, Sanz-Serna and Shaw, Split HMC revisited)."""

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        cos, sin = jnp.cos(time), jnp.sin(time)
        return cos * position + sin * momentum, cos * momentum - sin * position

    def kick(self, position: Array, gradient: Array, time: Array) -> Array:
        return time * (gradient + position)


class MidpointRotation(Rotation):
    """The rotation through 2·atan(time/2), which is the implicit midpoint rule.

    With the same kicks it conserves the energy of a unit normal wherever that is centered, which
    the rotation through `time` does not. A step of 2 is Newton's step plus noise.
    """

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        sin = time / (1 + time**2 / 4)
        cos = 1 - time * sin / 2
        return cos * position + sin * momentum, cos * momentum - sin * position


class GaussianFlow(NamedTuple):
    """The flow of any Gaussian: a rotation at its own frequency along each principal axis."""

    mean: Array
    frequencies: Array
    axes: Array | None  # orthonormal columns, or None for the coordinate axes

    def _project(self, vectors: Array) -> Array:
        return vectors if self.axes is None else matmul(self.axes.T, vectors)

    def _restore(self, vectors: Array) -> Array:
        return vectors if self.axes is None else matmul(self.axes, vectors)

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        omega = self.frequencies[:, None]
        start = omega * self._project(position - self.mean[:, None]), self._project(momentum)
        end = Rotation().drift(*start, omega * time)
        # Adding the change keeps a step of size zero exact.
        return (
            position + self._restore((end[0] - start[0]) / omega),
            momentum + self._restore(end[1] - start[1]),
        )

    def kick(self, position: Array, gradient: Array, time: Array) -> Array:
        offset = self._project(position - self.mean[:, None])
        return time * (gradient + self._restore(self.frequencies[:, None] ** 2 * offset))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splitting:
    """Kicks and drifts in turn, as fractions of a step. Palindromes are reversible."""

    kicks: tuple[float, ...] = dataclasses.field(metadata={"static": True})
    drifts: tuple[float, ...] = dataclasses.field(metadata={"static": True})
    flow: Flow

    @property
    def gradients_per_step(self) -> int:
        return len(self.drifts)

    def step(
        self, evaluate: Evaluate, point: Point, momentum: Array, size: Array
    ) -> tuple[Point, Array]:
        """One step for each particle; `size` is one number, or one for each."""

        def kick(point: Point, fraction: float) -> Array:
            position, _, gradient = point.transformed
            return self.flow.kick(position, gradient, fraction * size)

        momentum = momentum + kick(point, self.kicks[0])
        for drift, fraction in zip(self.drifts, self.kicks[1:], strict=True):
            position, momentum = self.flow.drift(point.transformed.position, momentum, drift * size)
            point = evaluate(position)
            momentum = momentum + kick(point, fraction)
        return point, momentum


# The outer kick that minimizes the leading error term (McLachlan, 1995).
_OUTER_KICK = 0.1931833275037836

leapfrog = Splitting((0.5, 0.5), (1.0,), Free())
two_stage = Splitting((_OUTER_KICK, 1 - 2 * _OUTER_KICK, _OUTER_KICK), (0.5, 0.5), Free())
rotate_kick = Splitting((0.5, 0.5), (1.0,), Rotation())
midpoint_kick = Splitting((0.5, 0.5), (1.0,), MidpointRotation())  # the scheme of `sample`


def exact_gaussian(mean: ArrayLike, covariance: ArrayLike) -> Splitting:
    """The exact flow of N(mean, covariance), at any step size.

    On any other target this is a second-order scheme that kicks with the difference.

    Args:
        mean: a number, or a vector over the flattened position, in the frame's coordinates.
        covariance: a matrix, or a vector of variances, in the same coordinates.
    """
    center, matrix = np.atleast_1d(np.asarray(mean, float)), np.atleast_1d(np.asarray(covariance))
    size = len(matrix)
    if matrix.shape not in [(size,), (size, size)] or center.shape not in [(1,), (size,)]:
        raise ValueError(
            "covariance must be a vector of variances or a square matrix, and mean a number or a "
            f"vector to match; got shapes {matrix.shape} and {center.shape}."
        )
    if not (np.isfinite(center).all() and np.isfinite(matrix).all()):
        raise ValueError("mean and covariance must be finite.")
    variances, axes = (matrix, None) if matrix.ndim == 1 else np.linalg.eigh(matrix)
    if variances.min() <= 0 or np.abs(matrix - matrix.T).max() > 1e-5 * variances.max():
        raise ValueError("covariance must be symmetric and positive definite.")
    flow = GaussianFlow(*jax.device_put((np.broadcast_to(center, size), variances**-0.5, axes)))
    return dataclasses.replace(leapfrog, flow=flow)


def fit_steps(time: Array, step_size: ArrayLike) -> tuple[Array, Array]:
    """The fewest equal steps, none longer than `step_size`, that add up to `time`: count and size.

    Where the time is negative, not finite or too long to count, that is one step of size NaN.
    """
    # Rounding must not turn 0.3 / 0.1 into four steps.
    count = jnp.maximum(jnp.ceil(time / step_size * (1 - 4 * jnp.finfo(time.dtype).eps)), 1)
    is_valid = (time >= 0) & (count < 2.0**31) & (jnp.asarray(step_size) > 0)
    count = jnp.where(is_valid, count, 1)
    return count.astype(jnp.int32), jnp.where(is_valid, time / count, jnp.nan)
