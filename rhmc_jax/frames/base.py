"""The frame interface, composition of frames, and a density in a frame's coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from rhmc_jax.core.arrays import xp
from rhmc_jax.core.density import Evaluation


class Frame(Protocol):
    """A bijection x = forward(z), as a pytree. Both maps take one column per particle.

    A frame may also define `pull_back_evaluation(evaluation)` in closed form, which spares
    warm-up a compilation. Without it, the derivatives come from autodiff.
    """

    def forward(self, z: Array) -> tuple[Array, Array]:
        """Return x, and log |det ∂x/∂z| for each column, up to a constant."""

    def inverse(self, x: Array) -> Array:
        """Return z."""


class Point(NamedTuple):
    """Evaluated particles, in a frame's coordinates and in the density's own."""

    transformed: Evaluation
    untransformed: Evaluation


class Identity(NamedTuple):
    """No change of variables."""

    def forward(self, z: Array) -> tuple[Array, Array]:
        return z, xp.zeros_like(z[0])

    def inverse(self, x: Array) -> Array:
        return x


def forward_layers(layers: Any, z: Array) -> tuple[Array, Array]:
    """`forward` of a tuple of frames, of which the first is the outermost."""
    total: Any = 0
    for layer in reversed(layers):
        z, log_det_jacobian = layer.forward(z)
        total += log_det_jacobian
    return z, total


class Composed(NamedTuple):
    """x = outer(inner(z))."""

    outer: Frame
    inner: Frame

    def forward(self, z: Array) -> tuple[Array, Array]:
        return forward_layers(self, z)

    def inverse(self, x: Array) -> Array:
        return self.inner.inverse(self.outer.inverse(x))


def evaluate_in_frame(evaluate: Callable[[Array], Evaluation], frame: Frame, z: Array) -> Point:
    """Return the particles at frame coordinates `z`, given the density's `evaluate(x)`."""
    (x, log_det_jacobian), pull_back = jax.vjp(frame.forward, z)
    untransformed = evaluate(x)
    (gradient,) = pull_back((untransformed.gradient, xp.ones_like(log_det_jacobian)))
    transformed = Evaluation(z, untransformed.logdensity + log_det_jacobian, gradient)
    return Point(transformed, untransformed)


def pull_back_evaluation(frame: Any, evaluation: Evaluation) -> Evaluation:
    """Express `evaluation` in the coordinates of `frame`, without evaluating the density."""
    if hasattr(frame, "pull_back_evaluation"):
        return frame.pull_back_evaluation(evaluation)
    z = frame.inverse(evaluation.position)
    if hasattr(frame, "pull_back_gradient"):  # it is affine
        return Evaluation(z, evaluation.logdensity, frame.pull_back_gradient(evaluation.gradient))
    return evaluate_in_frame(lambda _: evaluation, frame, z).transformed
