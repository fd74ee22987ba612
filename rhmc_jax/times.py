"""Distributions of the integration time, and schedules of them.

A schedule is a function from the iteration k = 1, 2, ... to a `Law`. It is traced, so k is a JAX
integer. A `Law` is also a constant schedule.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from rhmc_jax.core.validation import validate_count, validate_non_negative, validate_positive

GROWTH = 9 / 8  # ratio of consecutive squared horizons in Theorem 2


@dataclasses.dataclass(frozen=True)
class Law(abc.ABC):
    """A distribution of the integration time. Every subclass is a pytree with the leaf `scale`.

    Args:
        scale: the paper's T.
    """

    scale: Any

    def __init_subclass__(cls) -> None:
        # Under `register_dataclass` the treedefs of all subclasses compare equal, so `jit` could
        # reuse one subclass's executable for another. Storing the type as static data prevents it.
        jax.tree_util.register_pytree_node(
            cls, lambda node: ((node.scale,), cls), lambda node_type, leaves: node_type(*leaves)
        )

    def __call__(self, iteration: Any) -> Self:
        return self

    @abc.abstractmethod
    def quantile(self, level: Array) -> Array:
        """Evaluate the inverse cumulative distribution function.

        Args:
            level: probabilities in [0, 1).
        """

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Draw integration times.

        Args:
            key: a JAX random key.
            shape: the shape of the output.
        """
        return self.quantile(jax.random.uniform(key, shape))

    def elapsed(self, time: Array) -> Array:
        """Return the increment of `total_time` for a trajectory of duration `time`."""
        return time

    def mean_cosine(self, frequency: Any) -> np.ndarray:
        """Compute φ(ω) = E cos ωτ in NumPy. Only `theory.gaussian` requires it.

        Args:
            frequency: the angular frequencies ω.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define mean_cosine.")


class Triangular(Law):
    """Density 2(T − t)/T² on [0, T].

    Args:
        scale: the maximum time T.
    """

    @property
    def mean(self) -> Any:
        return self.scale / 3

    def quantile(self, level: Array) -> Array:
        return self.scale * level / (1 + jnp.sqrt(1 - level))  # 1 − √(1 − u), without cancellation

    def mean_cosine(self, frequency: Any) -> np.ndarray:
        return np.sinc(frequency * float(self.scale) / (2 * np.pi)) ** 2


class Exponential(Law):
    """Density exp(−t/T)/T.

    Args:
        scale: the mean time T.
    """

    @property
    def mean(self) -> Any:
        return self.scale

    def quantile(self, level: Array) -> Array:
        return -self.scale * jnp.log1p(-level)

    def mean_cosine(self, frequency: Any) -> np.ndarray:
        return 1 / (1 + np.square(frequency * float(self.scale)))


class Fixed(Law):
    """A point mass at T, as in standard HMC.

    Args:
        scale: the time T.
    """

    @property
    def mean(self) -> Any:
        return self.scale

    def quantile(self, level: Array) -> Array:
        return self.scale * jnp.ones_like(level)

    def mean_cosine(self, frequency: Any) -> np.ndarray:
        return np.cos(frequency * float(self.scale))


class EndpointTriangular(Law):
    """T with probability ½, and otherwise Triangular(T).

    Args:
        scale: the maximum time T.
    """

    @property
    def mean(self) -> Any:
        return 2 * self.scale / 3

    def quantile(self, level: Array) -> Array:
        return Triangular(self.scale).quantile(jnp.minimum(2 * level, 1))

    def mean_cosine(self, frequency: Any) -> np.ndarray:
        triangular, endpoint = Triangular(self.scale), Fixed(self.scale)
        return (triangular.mean_cosine(frequency) + endpoint.mean_cosine(frequency)) / 2


Schedule = Callable[[Any], Law]


def growing(unit: float = 1.0) -> Schedule:
    """The schedule of Theorem 2: EndpointTriangular(T_k) with T_k = unit·(9/8)^(k/2).

    Args:
        unit: the factor T_0 that scales every horizon.
    """
    return Partial(_evaluate_growing, validate_positive("unit", unit))


def chebyshev(alpha: float, smoothness: float, degree: int) -> Schedule:
    """Fixed times (π/2)/√r over the Chebyshev roots r on [α, L], shortest first, in cycles.

    Args:
        alpha: the minimum curvature α.
        smoothness: the maximum curvature L, at least `alpha`.
        degree: the number of roots, which is the number of iterations in a cycle.
    """
    alpha = validate_positive("alpha", alpha)
    smoothness = validate_positive("smoothness", smoothness)
    validate_non_negative("smoothness - alpha", smoothness - alpha)
    return Partial(_evaluate_chebyshev, alpha, smoothness, float(validate_count("degree", degree)))


def compute_growing_horizon(unit: Any, iteration: Any) -> Any:
    return unit * GROWTH ** (iteration / 2)


def _evaluate_growing(unit: Any, iteration: Any) -> Law:
    return EndpointTriangular(compute_growing_horizon(unit, iteration))


def _evaluate_chebyshev(alpha: Any, smoothness: Any, degree: Any, iteration: Any) -> Law:
    half_angle = jnp.pi * ((iteration - 1) % degree + 0.5) / (2 * degree)
    root = alpha + (smoothness - alpha) * jnp.cos(half_angle) ** 2
    return Fixed(0.5 * jnp.pi / jnp.sqrt(root))


def validate_schedule(times: Schedule) -> Schedule:
    """Return `times`, with its scale converted to a float if it is a `Law`."""
    if isinstance(times, Law):
        name = f"The scale of {type(times).__name__}"
        return dataclasses.replace(times, scale=validate_positive(name, times.scale))
    if isinstance(times, type) or not callable(times):
        raise TypeError(
            "times must be a Law, such as rhmc.times.Triangular(2.0), or a function from the "
            f"iteration to a Law; got {times!r}."
        )
    return times
