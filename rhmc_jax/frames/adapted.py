"""The frame that warm-up adapts: an affine one, inside a nonlinear one where that fits better."""

from typing import NamedTuple

from jax import Array

from rhmc_jax.core.control import apply_if, select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.affine import Affine
from rhmc_jax.frames.base import Point, pull_back_evaluation
from rhmc_jax.frames.nonlinear import NonlinearFrame


class AdaptedFrame(NamedTuple):
    """x = nonlinear(affine(z)) if `is_nonlinear`, else affine(z)."""

    affine: Affine
    nonlinear: NonlinearFrame | None  # None where none may be fitted
    is_nonlinear: Value

    def forward(self, z: Array) -> tuple[Array, Array]:
        result = self.affine.forward(z)
        if self.nonlinear is None:
            return result
        return select(self.is_nonlinear, self.nonlinear.forward(result[0]), result)

    def inverse(self, x: Array) -> Array:
        if self.nonlinear is not None:
            x = select(self.is_nonlinear, self.nonlinear.inverse(x), x)
        return self.affine.inverse(x)

    def pull_back_nonlinear(self, evaluation: Evaluation) -> Evaluation:
        """Express `evaluation` in the coordinates that the affine frame maps to."""
        if self.nonlinear is None:
            return evaluation
        return apply_if(self.is_nonlinear, self.nonlinear.pull_back_evaluation, evaluation)

    def build_point(self, evaluation: Evaluation) -> Point:
        outer = self.pull_back_nonlinear(evaluation)
        return Point(pull_back_evaluation(self.affine, outer), evaluation)
