"""The nonlinear frame: skew every coordinate, then let parents shift and scale their children."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import optimization_barrier
from rhmc_jax.core.density import Evaluation
from rhmc_jax.frames.affine import Diagonal
from rhmc_jax.frames.base import forward_layers, pull_back_evaluation
from rhmc_jax.frames.coupling import NUM_PARENTS, ConditionerWeights, Coupling
from rhmc_jax.frames.sinh_arcsinh import SinhArcsinhFrame


class NonlinearFrame(NamedTuple):
    """x = standardization(coupling(skew(y))). Each field is a layer, the outermost first."""

    standardization: Diagonal
    coupling: Coupling
    skew: SinhArcsinhFrame

    def forward(self, y: Array) -> tuple[Array, Array]:
        x, log_det_jacobian = forward_layers(self, y)
        return optimization_barrier(x), log_det_jacobian

    def inverse(self, x: Array) -> Array:
        for layer in self:
            x = layer.inverse(x)
        return x

    def pull_back_evaluation(self, outer: Evaluation) -> Evaluation:
        return functools.reduce(lambda e, layer: pull_back_evaluation(layer, e), self, outer)


def build_identity_nonlinear_frame(dim: int, dtype: np.dtype) -> NonlinearFrame:
    zeros: Any = np.zeros((1 + NUM_PARENTS, dim), dtype)
    weights = ConditionerWeights(*[zeros] * len(ConditionerWeights._fields))
    coupling = Coupling(zeros[1:].astype(np.int32), zeros[1:], zeros[1:], weights)
    return NonlinearFrame(Diagonal(zeros[0], zeros[0] + 1), coupling, SinhArcsinhFrame(*zeros[:3]))
