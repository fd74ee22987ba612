"""Exact moments of conditionally Gaussian models, by quadrature over the log scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.targets.target import ReferenceMoments, compute_mixture_moments


class ConditionalGaussian(NamedTuple):
    """The Gaussian variables' distribution given the scales, with one row per grid point."""

    log_evidence: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def make_grid(*axes: np.ndarray) -> np.ndarray:
    """Return the Cartesian product of `axes`, with shape [points, len(axes)]."""
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))


def compute_grid_moments(
    log_scales: np.ndarray, log_prior: np.ndarray, conditional: ConditionalGaussian
) -> ReferenceMoments:
    """Compute the moments of the grid variables, followed by those of the Gaussian variables.

    Args:
        log_scales: Uniformly spaced grid points, with shape [points, axes].
        log_prior: Log prior density at each grid point.
        conditional: Distribution of the Gaussian variables at each grid point.
    """
    log_weights = log_prior + conditional.log_evidence
    means = np.hstack([log_scales, conditional.mean])
    variances = np.hstack([np.zeros_like(log_scales), conditional.variance])
    return compute_mixture_moments(np.exp(log_weights - log_weights.max()), means, variances)


def _move_grid_variables_last(
    reference: ReferenceMoments, variable_count: int = 1
) -> ReferenceMoments:
    return ReferenceMoments(*np.roll(np.array(reference), -variable_count, axis=1))


def _integrate_gaussian(
    precision: np.ndarray, linear_term: np.ndarray, log_constant: np.ndarray
) -> ConditionalGaussian:
    """Integrate exp(log_constant + linear_term·x − x·precision·x / 2) over x."""
    covariance = np.linalg.inv(precision)
    mean = np.matvec(covariance, linear_term)
    log_integral = np.vecdot(mean, linear_term) - np.linalg.slogdet(precision).logabsdet
    return ConditionalGaussian(
        log_constant + log_integral / 2, mean, np.diagonal(covariance, 0, 1, 2)
    )


def compute_regression_moments(
    design: np.ndarray,
    y: np.ndarray,
    loc: Any = 0.0,
    scale: Any = np.inf,
    noise_prior: Callable[[np.ndarray], np.ndarray] = np.ones_like,
) -> ReferenceMoments:
    """Compute the moments of a linear regression's coefficients and log noise scale.

    Args:
        design: Design matrix, with shape [observations, coefficients].
        y: Observed responses.
        loc: Mean of the coefficients' normal prior.
        scale: Standard deviation of that prior; infinity gives a flat prior.
        noise_prior: Unnormalized prior density of the noise scale.
    """
    # Use offsets from the least-squares fit to avoid catastrophic cancellation.
    coefficients = np.linalg.lstsq(design, y)[0]
    residual_sum_of_squares = np.sum((y - design @ coefficients) ** 2)
    prior_precision = np.ones_like(coefficients) / np.square(scale)
    log_noise = (
        np.log(residual_sum_of_squares / len(y)) + np.linspace(-12, 12, 97) / np.sqrt(len(y) / 2)
    ) / 2
    noise_precision = np.exp(-2 * log_noise)
    conditional = _integrate_gaussian(
        np.diag(prior_precision) + noise_precision[:, None, None] * (design.T @ design),
        prior_precision * (loc - coefficients),
        -noise_precision * residual_sum_of_squares / 2 - len(y) * log_noise,
    )
    log_prior = np.log(noise_prior(np.exp(log_noise))) + log_noise
    conditional = conditional._replace(mean=conditional.mean + coefficients)
    return _move_grid_variables_last(
        compute_grid_moments(log_noise[:, None], log_prior, conditional)
    )


def compute_schools_moments(y: np.ndarray, sigma: np.ndarray, centred: bool) -> ReferenceMoments:
    """Compute the eight-schools moments by quadrature over the effects' mean and log scale.

    Args:
        y: Observed effects.
        sigma: Standard errors of `y`.
        centred: Whether to return moments of the effects, or of the standardized effects.
    """
    points = make_grid(np.arange(-25, 35, 0.5), np.arange(-25, 8, 0.1))
    mean, scale = points[:, :1], np.exp(points[:, 1:])
    marginal_variance = sigma**2 + scale**2
    effects, variances = scale * (y - mean) / marginal_variance, sigma**2 / marginal_variance
    if centred:
        effects, variances = mean + scale * effects, scale**2 * variances
    log_evidence = -0.5 * np.sum(
        np.log(marginal_variance) + (y - mean) ** 2 / marginal_variance, -1
    )
    log_prior = (np.log(scale / (25 + scale**2)) - mean**2 / 50).ravel()
    reference = compute_grid_moments(
        points, log_prior, ConditionalGaussian(log_evidence, effects, variances)
    )
    return _move_grid_variables_last(reference, 2)
