"""Find and restart the particles that will not reach the target by themselves.

Low density alone makes no outlier, since a wide mode has low density and may still have weight.
An outlier is also low in *mass*: density times the local volume that its score suggests.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import build_indices, xp
from rhmc_jax.core.control import apply_if
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import get_quantile, subsample_particles
from rhmc_jax.core.trees import Value

T = TypeVar("T")


class OutlierState(NamedTuple):
    """One entry for each particle."""

    step_size_multiplier: Array
    iterations_unmixed: Array  # in tuning, until it accepts the common step; −1 after that
    lag_round_count: Array  # consecutive rounds without progress while it lags; else −1


class Ranking(NamedTuple):
    """How each particle compares with the ensemble."""

    median_logdensity: Array
    weights: Array  # for fitting: they sum to 1, and no extreme particle dominates
    deficit: Array  # the smaller of those in log density and in log mass, behind the leaders
    is_lagging: Array  # whether chance cannot explain the deficit
    mass_deficit: Array  # behind the median


def init_outliers(ones: Array) -> OutlierState:
    return OutlierState(ones, *[xp.full_like(ones, value, np.int32) for value in (0, -1)])


def rank_particles(particles: Evaluation, is_burn_in: bool) -> Ranking:
    (position, logdensity, gradient), phase = particles, int(not is_burn_in)
    dim, tiny = len(position), np.finfo(logdensity.dtype).tiny
    distance, steepness = abs(position).max(axis=0) + tiny, abs(gradient).mean(axis=0) + tiny
    mass = logdensity - dim * xp.log(steepness)
    ordered = xp.sort(subsample_particles(xp.stack([logdensity, mass, distance, steepness])))
    median, leading = (get_quantile(ordered, q) for q in (0.5, config.LEADING_QUANTILE[phase]))
    size = xp.maximum(distance / median[2], steepness / (median[3] + 1e-3))
    weights = xp.minimum(config.MAX_UNWEIGHTED_SIZE[phase] / size, 1) ** 2
    deficit = xp.minimum(leading[0] - logdensity, leading[1] - mass)
    # Many dimensions explain a large deficit, but not one that a single coordinate accounts for.
    is_distant = distance > config.DISTANT_RATIO * median[2] + 1
    allowance = xp.where(is_distant, *config.DEFICIT_PER_ROOT_DIM) * dim**0.5
    is_lagging = deficit > config.MIN_DEFICIT + allowance
    # In burn-in nearly all particles lag. In tuning the few that do must not affect the estimates.
    weights = xp.where(xp.isfinite(logdensity + size) & (is_burn_in | ~is_lagging), weights, 0)
    return Ranking(median[0], weights / weights.sum(), deficit, is_lagging, median[1] - mass)


def update_outliers(
    state: OutlierState,
    ranking: Ranking,
    has_moved: Array,
    gain: Array,
    is_burn_in: bool,
    round_length: Value = 1,
) -> tuple[OutlierState, Array]:
    """Return the state after a round that raised each log density by `gain`, and the outliers."""
    multiplier, unmixed, lag = state
    is_mixed = (unmixed < 0) | (has_moved & (multiplier == 1) & ~ranking.is_lagging)
    if not is_burn_in:  # once a particle has moved with the rest, it follows the target's tails
        unmixed = xp.where(is_mixed, -1, unmixed + round_length)
    is_searching = is_burn_in | (multiplier < 1) | (unmixed > config.UNMIXED_SEARCH_ITERATIONS)
    factor = xp.where(has_moved, config.STEP_GROWTH, config.STEP_SHRINKAGE).astype(gain.dtype)
    multiplier = xp.where(is_searching, (multiplier * factor).clip(1e-30, 1), multiplier)

    # Rejections do not count until the step has shrunk: the particle may be near a narrow mode.
    has_tried = has_moved | (multiplier < config.MIN_TRIED_MULTIPLIER) | (not is_burn_in)
    lag = xp.where(gain > config.MIN_PROGRESS * ranking.deficit, 0, xp.maximum(lag, 0) + has_tried)
    lag = xp.where(ranking.is_lagging & (unmixed >= 0), lag, -1)
    is_overdue = unmixed > config.MAX_UNMIXED_ITERATIONS
    is_rare = is_overdue.mean(dtype=gain.dtype) < config.MAX_UNMIXED_FRACTION
    is_trapped = is_overdue & is_rare & (ranking.mass_deficit > config.MIN_MASS_DEFICIT)
    is_stalled = lag >= config.MAX_LAG_ROUNDS[not is_burn_in]
    return OutlierState(multiplier, unmixed, lag), is_trapped | is_stalled


def replace_particles(particles: T, is_replaced: Array, is_donor: Array) -> T:
    """Overwrite the columns that `is_replaced` marks, evenly from all the donors."""

    def copy_columns(particles: T) -> T:
        count, index = xp.cumsum(is_donor), build_indices(is_donor)
        source = xp.where(is_replaced, xp.searchsorted(count, 1 + index % count[-1].clip(1)), index)
        return jax.tree.map(lambda values: xp.take(values, source, axis=-1, mode="clip"), particles)

    return apply_if(is_replaced.any() & is_donor.any(), copy_columns, particles)
