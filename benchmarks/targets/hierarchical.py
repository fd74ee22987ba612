"""Centred hierarchical models that are Gaussian given their scales, so have exact moments."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.targets import exact
from benchmarks.targets.data import read_gym_arrays
from benchmarks.targets.densities import (
    log_half_normal_logpdf,
    normal_log_scale_logpdf,
    normal_logpdf,
)
from benchmarks.targets.target import Target, make_target

_GROUP_COUNT = 100
_MEAN_PRIOR_SD = 5.0


def brownian_logdensity(
    x: jax.Array, observed: jax.Array, observed_indices: jax.Array
) -> jax.Array:
    """x is the log innovation scale, the log observation scale and the 30 locations."""
    path = x[2:]
    path_logdensity = normal_log_scale_logpdf(jnp.diff(path, prepend=0.0), 0.0, x[0])
    return (
        normal_logpdf(x[:2], 0.0, 2.0)
        + path_logdensity
        + normal_log_scale_logpdf(observed, path[observed_indices], x[1])
    )


def _condition_path_on_scales(
    log_scales: np.ndarray, series: np.ndarray
) -> exact.ConditionalGaussian:
    is_observed, times = ~np.isnan(series), np.arange(1.0, len(series) + 1)
    walk_covariance = np.minimum.outer(times, times)
    # One eigenbasis diagonalizes the observations' covariance for all scales.
    eigenvalues, eigenvectors = np.linalg.eigh(walk_covariance[is_observed][:, is_observed])
    innovation_variance, noise_variance = np.exp(2 * log_scales.T)[..., None]
    marginal_variance = innovation_variance * eigenvalues + noise_variance
    rotated = series[is_observed] @ eigenvectors
    cross_covariance = walk_covariance[:, is_observed] @ eigenvectors
    return exact.ConditionalGaussian(
        log_evidence=-0.5 * np.sum(np.log(marginal_variance) + rotated**2 / marginal_variance, -1),
        mean=(innovation_variance * rotated / marginal_variance) @ cross_covariance.T,
        variance=innovation_variance * times
        - (innovation_variance**2 / marginal_variance) @ cross_covariance.T**2,
    )


def build_brownian() -> Target:
    """Use the Inference Gym's data, and recompute its moments, which disagree with the model."""
    arrays = read_gym_arrays("internal/datasets/brownian_motion_missing_middle_observations")
    series = arrays["OBSERVED_LOC"].astype(float)
    observed_indices = np.flatnonzero(~np.isnan(series))
    grid = exact.make_grid(np.arange(-8, 2, 0.1), np.arange(-14, 2, 0.1))
    reference = exact.compute_grid_moments(
        grid, -np.sum(grid**2, -1) / 8, _condition_path_on_scales(grid, series)
    )
    return make_target(
        "brownian", brownian_logdensity, (series[observed_indices], observed_indices), reference
    )


def varying_slopes_logdensity(
    x: jax.Array, group: jax.Array, predictor: jax.Array, y: jax.Array
) -> jax.Array:
    """x is three log scales (intercepts, slopes, noise), two means, the intercepts, the slopes."""
    log_scales, means, effects = x[:3], x[3:5], x[5:].reshape(2, -1)
    prior = log_half_normal_logpdf(log_scales, 1.0) + normal_logpdf(means, 0.0, _MEAN_PRIOR_SD)
    effects_logdensity = normal_log_scale_logpdf(effects, means[:, None], log_scales[:2, None])
    fitted = effects[0][group] + effects[1][group] * predictor
    return prior + effects_logdensity + normal_log_scale_logpdf(y, fitted, log_scales[2])


def _condition_effects_on_scales(
    log_scales: np.ndarray, group: np.ndarray, predictor: np.ndarray, y: np.ndarray
) -> exact.ConditionalGaussian:
    """Marginalize each group's two effects, then the two means. Axes: grid, group, effect."""
    design, membership = np.column_stack([np.ones_like(y), predictor]), np.eye(_GROUP_COUNT)[group]
    prior_precision = np.exp(-2 * log_scales[:, None, :2])
    noise_precision = np.exp(-2 * log_scales[:, 2, None, None])
    gram = np.einsum("ng,ni,nj->gij", membership, design, design)
    prior_matrix = prior_precision[..., None] * np.eye(2)
    within_covariance = np.linalg.inv(prior_matrix + noise_precision[..., None] * gram)
    linear_term = noise_precision * (membership.T @ (design * y[:, None]))
    # A group's conditional mean is local_mean + gain · means.
    local_mean, gain = np.matvec(within_covariance, linear_term), within_covariance @ prior_matrix
    between_covariance = np.linalg.inv(
        np.eye(2) / _MEAN_PRIOR_SD**2 + np.sum(prior_matrix - prior_matrix @ gain, 1)
    )
    means_linear_term = np.sum(prior_precision * local_mean, 1)
    means = np.matvec(between_covariance, means_linear_term)
    effects = local_mean + np.matvec(gain, means[:, None])
    effect_variances = np.diagonal(
        within_covariance + gain @ between_covariance[:, None] @ gain.mT, axis1=-2, axis2=-1
    )
    quadratic_form = np.sum(local_mean * linear_term, (1, 2)) + np.vecdot(means, means_linear_term)
    log_determinant = (
        np.linalg.slogdet(within_covariance).logabsdet.sum(1)
        + np.linalg.slogdet(between_covariance).logabsdet
    )
    normalizers = log_scales @ [_GROUP_COUNT, _GROUP_COUNT, len(y)]
    return exact.ConditionalGaussian(
        log_evidence=(quadratic_form - noise_precision.ravel() * (y @ y) + log_determinant) / 2
        - normalizers,
        mean=np.hstack([means, *np.moveaxis(effects, -1, 0)]),
        variance=np.hstack(
            [
                np.diagonal(between_covariance, axis1=1, axis2=2),
                *np.moveaxis(effect_variances, -1, 0),
            ]
        ),
    )


def build_varying_slopes() -> Target:
    """Build a regression with 600 synthetic observations in 100 groups of unequal size."""
    rng = np.random.default_rng(0)
    group, predictor = np.sort(rng.integers(_GROUP_COUNT, size=600)), rng.normal(size=600)
    intercepts, slopes = rng.normal(1.0, 1.0, _GROUP_COUNT), rng.normal(-0.5, 0.5, _GROUP_COUNT)
    args = (group, predictor, rng.normal(intercepts[group] + slopes[group] * predictor))
    grid = exact.make_grid(
        np.arange(-0.7, 0.7, 0.1), np.arange(-2.5, 0.1, 0.1), np.arange(-0.24, 0.25, 0.04)
    )
    log_prior = np.sum(grid - np.exp(2 * grid) / 2, -1)
    reference = exact.compute_grid_moments(
        grid, log_prior, _condition_effects_on_scales(grid, *args)
    )
    return make_target("varying_slopes", varying_slopes_logdensity, args, reference)
