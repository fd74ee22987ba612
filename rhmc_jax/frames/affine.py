"""Affine frames: diagonal, low-rank plus diagonal, and dense.

Each also has `pull_back_gradient`, the transposed Jacobian's product; `marginal_std`, the standard
deviations of the image of a standard normal; and `log_det_jacobian`, the constant that `forward`
omits.
"""

from typing import NamedTuple

import jax
from jax import Array

from rhmc_jax.core.arrays import invert_lower, matmul, xp


class Diagonal(NamedTuple):
    """x = shift + scale·z, for vectors `shift` and `scale`."""

    shift: Array
    scale: Array

    @property
    def marginal_std(self) -> Array:
        return self.scale

    @property
    def log_det_jacobian(self) -> Array:
        return xp.log(self.scale).sum()

    def forward(self, z: Array) -> tuple[Array, Array]:
        return self.shift[:, None] + self.scale[:, None] * z, xp.zeros_like(z[0])

    def inverse(self, x: Array) -> Array:
        return (x - self.shift[:, None]) / self.scale[:, None]

    def pull_back_gradient(self, gradient: Array) -> Array:
        return self.scale[:, None] * gradient


class Dense(NamedTuple):
    """x = shift + factor·z, where `factor` is the lower Cholesky factor of a covariance."""

    shift: Array
    factor: Array

    @property
    def marginal_std(self) -> Array:
        return xp.sqrt((self.factor**2).sum(axis=1))

    @property
    def log_det_jacobian(self) -> Array:
        return xp.log(self.factor.diagonal()).sum()

    def forward(self, z: Array) -> tuple[Array, Array]:
        return self.shift[:, None] + matmul(self.factor, z), xp.zeros_like(z[0])

    def inverse(self, x: Array) -> Array:
        centered = x - self.shift[:, None]
        if x.shape[1] == 1:
            return jax.scipy.linalg.solve_triangular(self.factor, centered, lower=True)
        # A solve cannot be sharded over its columns; a product can.
        return matmul(invert_lower(self.factor), centered)

    def pull_back_gradient(self, gradient: Array) -> Array:
        return matmul(self.factor.T, gradient)


class LowRank(NamedTuple):
    """Scale z by `stretch` along the orthonormal columns of `basis`, then apply `diagonal`."""

    diagonal: Diagonal
    basis: Array
    stretch: Array

    @property
    def marginal_std(self) -> Array:
        return self.diagonal.scale * xp.sqrt(1 + matmul(self.basis**2, self.stretch**2 - 1))

    @property
    def log_det_jacobian(self) -> Array:
        return self.diagonal.log_det_jacobian + xp.log(self.stretch).sum()

    def _scale_subspace(self, z: Array, factors: Array) -> Array:
        return z + matmul(self.basis * (factors - 1), matmul(self.basis.T, z))

    def forward(self, z: Array) -> tuple[Array, Array]:
        return self.diagonal.forward(self._scale_subspace(z, self.stretch))

    def inverse(self, x: Array) -> Array:
        return self._scale_subspace(self.diagonal.inverse(x), 1 / self.stretch)

    def pull_back_gradient(self, gradient: Array) -> Array:
        return self._scale_subspace(self.diagonal.pull_back_gradient(gradient), self.stretch)


Affine = Diagonal | LowRank | Dense
