"""Tests for errors of arithmetic that change the sampled distribution."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import dot, xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Value

_MAX_MEDIAN_ERROR = 0.07  # nats; more noise than this costs more steps than float64 costs time
_MAX_ERROR = 0.25  # nats at one particle, which a saturating transform exceeds
_MAX_BIAS = 0.01  # standard deviations, about twice the standard error of a default run
_MAX_ROUNDING_ERROR = 0.03  # of a position or a reported value, in standard deviations
_MAX_AFFECTED_FRACTION = 5e-4  # of the particles or the proposals
_MAX_AFFECTED_TAILS = 0.05  # the same fraction, of the lowest among each particle's 100 draws
_NEGLIGIBLE_DEPTH = 2  # nats below the lowest particle

Outputs = tuple[Array, Array | None]  # of `Model.compute_outputs`, for each particle


class Numerics(NamedTuple):
    """Flags. All but the last invalidate a run."""

    imprecise: Value  # float32 changes the density or a reported value
    nonfinite_gradient: Value  # proposals of non-negligible density were rejected for it
    invalid_model: Value  # `Model.validate` failed where no error could be raised
    lacks_float64: Value  # there was no float64 evaluation to compare with


def is_imprecise(
    reference: Outputs,
    reference_at_probes: Outputs,
    particles: Evaluation,
    reported: Array | None,
    at_probes: Array,
    blocked_rate: Array,
) -> Array:
    """Whether the log density at the `particles` or `at_probes`, or `reported`, differ visibly."""
    has_failed = (
        is_density_noisy(reference, particles.logdensity)
        | _is_density_biased(particles.position, particles.logdensity, reference[0])
        | _is_tail_imprecise(at_probes, reference_at_probes[0])
        | is_truncated(reference[0], reference_at_probes[0], blocked_rate, at_probes)
    )
    if reported is None or reference[1] is None:
        return has_failed
    return has_failed | _is_reported_imprecise(reported, reference[1])


def _compute_errors(logdensity: Array, reference: Array) -> Array:
    """The error of each log density, apart from a constant. 0 where either has no value."""
    errors = reference - logdensity
    is_finite = xp.isfinite(errors)
    offset = xp.median(xp.where(is_finite, errors, errors[xp.argmax(is_finite)]))
    return xp.where(is_finite, errors - offset, 0)


def _find_outliers(errors: Array) -> Array:
    return xp.abs(errors) > _MAX_ERROR + 8 * xp.median(xp.abs(errors))


def _is_tail_imprecise(logdensity: Array, reference: Array) -> Array:
    """Whether many particles' lowest draws have errors, which one ensemble is too small to show."""
    return xp.mean(_find_outliers(_compute_errors(logdensity, reference))) > _MAX_AFFECTED_TAILS


def is_density_noisy(reference: Outputs, logdensity: Array) -> Array:
    """A test that holds before convergence too, since outliers do not affect it."""
    return xp.median(xp.abs(_compute_errors(logdensity, reference[0]))) > _MAX_MEDIAN_ERROR


def _is_density_biased(position: Array, logdensity: Array, reference: Array) -> Array:
    """Whether reweighting the particles to the `reference` density would move their moments."""
    errors, (dim, count) = _compute_errors(logdensity, reference), position.shape
    has_outliers = xp.mean(_find_outliers(errors)) > _MAX_AFFECTED_FRACTION
    offsets = position - position[:, :1]
    offsets -= xp.mean(offsets, axis=1, keepdims=True)
    standardized = offsets / xp.std(offsets, axis=1, keepdims=True)
    # To first order, a mean or an sd moves by its covariance with the errors.
    weights = ((errors - xp.mean(errors)) / count).astype(position.dtype)
    bias = xp.maximum(xp.abs(dot(standardized, weights)), xp.abs(dot(standardized**2, weights)) / 2)
    allowance = math.sqrt((2 * math.log(2 * dim) + 12) / count) * xp.std(errors)
    return has_outliers | xp.any(bias > _MAX_BIAS + allowance)


def _is_reported_imprecise(reported: Array, reference: Array) -> Array:
    """Whether a reported row is off by a visible part of its spread, or of its constant value."""
    error = xp.mean(xp.abs(reported - reference), axis=1)
    spread, size = xp.std(reference, axis=1), xp.mean(xp.abs(reference), axis=1)
    scale = xp.where(spread > 1e-13 * size, spread, size)
    # The absolute bound spares a probability that rounds to 1.
    return xp.any((error > _MAX_ROUNDING_ERROR * scale) & (error > 1e-5))


def is_position_coarse(position: Array) -> Array:
    """Whether rounding would move the estimate of a mean by several of its standard errors."""
    spread = xp.std(position - position[:, :1], axis=1)
    resolution = np.finfo(position.dtype).eps * xp.abs(position[:, 0])
    return xp.any(resolution > _MAX_ROUNDING_ERROR * spread)


def is_truncated(
    logdensity: Array, proposed: Array, blocked_rate: Array, computed: Array | None = None
) -> Array:
    """Whether blocked proposals have so much density that rejecting them loses mass.

    `logdensity` is at the particles and `proposed` at their probes. If `computed` is given, only
    probes at which that log density is not finite count.
    """
    has_mass = xp.isfinite(proposed) & (proposed > xp.min(logdensity) - _NEGLIGIBLE_DEPTH)
    if computed is not None:
        has_mass &= ~xp.isfinite(computed)
    return xp.mean(xp.where(has_mass, blocked_rate, 0)) > _MAX_AFFECTED_FRACTION


def has_nonfinite_gradient(starts: Evaluation) -> Array:
    """Whether a start that is no lower than most has a finite density but no finite gradient."""
    values = xp.where(xp.isfinite(starts.logdensity), starts.logdensity, -np.inf)
    return xp.any(~starts.is_finite & xp.isfinite(values) & (values >= xp.median(values)))
