"""Fit an affine frame to positions and scores.

The covariance that minimizes the Fisher divergence is the matrix geometric mean of Cov(x) and
Cov(∇log p)⁻¹ (Seyboldt, Carlson and Carpenter, arXiv:2603.18845). On a Gaussian it is exact from
any ensemble larger than the dimension, converged or not. Each fit corrects the previous frame,
coordinate scales first, so float32 handles any conditioning within a few rounds.
"""

import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import build_identity, cholesky, dot, get_namespace, matmul, xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import center_rows
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.affine import Affine, Dense, Diagonal, LowRank


def build_identity_frame(positions: Array) -> Affine:
    """The identity, as the most flexible kind of frame that this ensemble can fit."""
    (dim, count), ones = positions.shape, xp.ones_like(positions[:, 0])
    if dim <= min(config.MAX_DENSE_DIM, count // 2):
        return Dense(0 * ones, xp.diag(ones))
    if count < config.MIN_LOW_RANK_PARTICLES:
        return Diagonal(0 * ones, ones)
    rank = min(config.MAX_RANK, count // config.PARTICLES_PER_RANK)
    basis = get_namespace(ones).eye(dim, rank, dtype=ones.dtype)
    return LowRank(Diagonal(0 * ones, ones), basis, ones[:rank])


def compute_robust_weights(particles: Evaluation, prior: Value = 1) -> Array:
    """Weights that sum to 1, and keep any one particle from dominating a fit."""
    size = (abs(particles.position) + abs(particles.gradient)).mean(axis=0)
    limit = config.MAX_UNWEIGHTED_FIT_SIZE * xp.exp(xp.log(size).mean())
    weights = prior * xp.minimum(limit / size, 1) ** 2
    return weights / weights.sum()


def refit_frame(
    frame: Affine, outer: Evaluation, inner: Evaluation, weights: Array, max_ratio: float
) -> Affine:
    """Return a better frame, given the weighted particles outside and inside `frame`.

    No scale exceeds the ensemble's spread by much more than `max_ratio`. That bound alone sets the
    scale where scores carry no information, as for a uniform distribution.
    """
    shift = dot(outer.position, weights)
    z, g = _center_particles(inner, weights)
    if isinstance(frame, Dense):
        return Dense(shift, matmul(frame.factor, _fit_dense_factor(z, g, weights, max_ratio)))
    correction = _fit_scales(z, g, weights, max_ratio)[0]
    if isinstance(frame, Diagonal):
        return Diagonal(shift, frame.scale * correction)
    scale = frame.diagonal.scale * correction
    z, g = _center_particles(outer, weights)
    z, g = z / scale[:, None], g * scale[:, None]
    # Position + score vanishes in every direction that needs no scaling.
    basis = _iterate_subspace((z + g) * xp.sqrt(weights), frame.basis)
    factor = _fit_dense_factor(matmul(basis.T, z), matmul(basis.T, g), weights, max_ratio)
    rotation, stretch, _ = get_namespace(factor).linalg.svd(xp.nan_to_num(factor))
    stretch = xp.maximum(stretch, 1e-6 * stretch[0])
    return LowRank(Diagonal(shift, scale), matmul(basis, rotation), stretch)


def _center_particles(particles: Evaluation, weights: Array) -> tuple[Array, Array]:
    return center_rows(particles.position, weights)[1], center_rows(particles.gradient, weights)[1]


def _fit_dense_factor(z: Array, g: Array, weights: Array, max_ratio: float) -> Array:
    scales, size = _fit_scales(z, g, weights, max_ratio)
    scales, root = scales[:, None], xp.sqrt(weights) / size
    covariance = _solve_geometric_mean(z / scales * root, g * scales * root, max_ratio * size)
    return scales * _factorize(covariance)


def _fit_scales(z: Array, g: Array, weights: Array, max_ratio: float) -> tuple[Array, Array]:
    """The diagonal fit, and the largest mean deviation in it.

    Both come from absolute deviations, because squares of extreme scores overflow. A normal's sd
    is 1.25 times its mean absolute deviation.
    """
    spread, steepness = dot(abs(z), weights), dot(abs(g), weights)
    scales = xp.minimum(xp.sqrt(spread) / xp.sqrt(steepness), 1.25 * max_ratio * spread)
    scales = xp.where(xp.isfinite(scales) & (scales > 0), scales, 1)
    return scales, xp.maximum(spread / scales, steepness * scales).max()


def _factorize(matrix: Array) -> Array:
    """The Cholesky factor, or the identity if there is none."""
    identity = build_identity(len(matrix), matrix)
    factor = cholesky(matrix * (1 + 1e-6 * identity))
    return xp.where(xp.isfinite(factor[-1, -1]), factor, identity)


def _solve_geometric_mean(z: Array, g: Array, max_ratio: Array) -> Array:
    """The C with C·(g gᵀ)·C = z zᵀ."""
    (dim, count), identity, both = z.shape, build_identity(len(z), z), xp.stack([z, g])
    covariances = matmul(both, both.mT)
    # One ridge on both leaves a direction that neither resolves as the previous frame had it.
    covariances += config.COVARIANCE_RIDGE * covariances.max() * identity
    root = _factorize(covariances[0])
    product = matmul(root.T, matmul(covariances[1], root))
    product = xp.where(xp.isfinite(product), product, identity)
    values, vectors = get_namespace(product).linalg.eigh(product)
    # Sampling noise alone takes the smallest eigenvalue this low (Marchenko and Pastur).
    floor = ((1 - (dim / count) ** 0.5) / max_ratio) ** 4
    values = xp.maximum(values, xp.maximum(floor, 1e-8 * values[-1]))
    factor = matmul(root, vectors) * values**-0.25
    covariance = matmul(factor, factor.T)
    return xp.where(xp.isfinite(covariance).all(), covariance, identity)


def _iterate_subspace(residuals: Array, basis: Array) -> Array:
    """One step of subspace iteration from `basis` towards the principal directions."""
    residuals = residuals / (abs(residuals).max() + np.finfo(residuals.dtype).tiny)
    qr = get_namespace(residuals).linalg.qr
    return qr(matmul(residuals, qr(matmul(residuals.T, basis))[0]))[0]
