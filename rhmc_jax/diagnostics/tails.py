"""Which moments the draws can estimate, and whether a few particles dominate them.

Both tests compare particles by two numbers for each row: `squares`, the sum of a particle's squared
deviations, and `peaks`, the largest of them.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp

# A tail with P(|x| > t) ∝ t^(−1/shape) has no variance from shape 1/2, and no mean from shape 1.
# The limits allow for the noise of the estimate.
_SD_SHAPE_LIMIT, _MEAN_SHAPE_LIMIT = 0.41, 0.85
_LIGHT_SHAPE_LIMIT = 0.25  # beyond it there is no fourth moment, so variances are too noisy to test
# Its density falls as t^(−exponent), with exponent = 1 + 1/shape.
_SD_EXPONENT_LIMIT, _MEAN_EXPONENT_LIMIT = 3.2, 2.2
_POWER_LAW_KURTOSIS = 15
# One particle's fraction of the variance, beyond that of `_TYPICAL_PARTICLES` average ones:
_TAIL_FRACTION = 0.01  # less than this, and no tail dominates the variance
_TRAPPED_FRACTION = 0.08  # inflates the sd by about 5%
_OUTLIER_FRACTION = 0.24  # inflates the sd by about 15%
_TYPICAL_PARTICLES = 6
_PERSISTENCE = 0.25  # the mean square of a trapped particle, relative to its peak
_MIN_FAR_COUNT = 32  # of peaks above the threshold, to leave several further out
_MIN_DRAWS = 32  # in fewer, every tail looks heavy and every particle persistent


class Tails(NamedTuple):
    """Flags with an entry for each row."""

    heavy: Array  # the tail is as heavy as one without a fourth moment
    undefined_mean: Array
    undefined_sd: Array  # there is no variance, or one particle's excursion dominates it


def assess_tails(squares: Array, peaks: Array, num_draws: Array) -> Tails:
    """Hill's (1975) estimate of the tail shape, from the top quarter or so of the `peaks`."""
    levels = xp.log(xp.clip(peaks, 1e-30, 1e38)) / 2
    center = xp.mean(levels, axis=1)
    upper = _average_above(levels, center)[0]
    threshold, far_threshold = (center + upper) / 2, _average_above(levels, upper)[0]
    average, count = _average_above(levels, threshold)
    far_average, far_count = _average_above(levels, far_threshold)
    # A rare event, a bounded quantity or a sparse gamma also stands out from its bulk, but its
    # tail becomes lighter further out. A power law keeps its shape, within the noise.
    far_shape = (far_average - far_threshold) * (1 + 2 / xp.sqrt(far_count))
    shape = xp.minimum(average - threshold, xp.where(count >= _MIN_FAR_COUNT, far_shape, np.inf))
    is_unbounded = xp.max(levels, axis=1) - upper > upper - threshold
    fraction = xp.max(squares, axis=1) / xp.sum(squares, axis=1)
    shape = xp.where(is_unbounded & (fraction > _TAIL_FRACTION), shape, 0)
    shape = xp.where(xp.any(xp.isinf(peaks), axis=1), np.inf, shape)
    allowance = 1 + 1 / xp.sqrt(count)
    lacks_variance = shape / allowance > _SD_SHAPE_LIMIT
    mean_shape = xp.maximum(shape, average - threshold) * allowance**2
    has_outlier = fraction > _OUTLIER_FRACTION + _TYPICAL_PARTICLES / peaks.shape[1]
    flags = Tails(
        heavy=shape / allowance > _LIGHT_SHAPE_LIMIT,
        undefined_mean=lacks_variance & (mean_shape > _MEAN_SHAPE_LIMIT),
        undefined_sd=lacks_variance | has_outlier,
    )
    return Tails(*(flag & (num_draws >= _MIN_DRAWS) for flag in flags))


def add_power_laws(tails: Tails, exponent: Array, kurtosis: Array) -> Tails:
    """Add the tails whose `exponent` the gradient shows.

    Trajectories enter a polynomial tail of a sampled coordinate slowly, so its draws look lighter.
    """
    exponent = xp.where(kurtosis > _POWER_LAW_KURTOSIS, exponent, np.inf)
    return tails._replace(
        undefined_mean=tails.undefined_mean | (exponent < _MEAN_EXPONENT_LIMIT),
        undefined_sd=tails.undefined_sd | (exponent < _SD_EXPONENT_LIMIT),
    )


def _average_above(levels: Array, threshold: Array) -> tuple[Array, Array]:
    """The mean of the entries of each row that exceed its threshold, and their number."""
    excess = levels - threshold[:, None]
    count = xp.maximum(xp.sum(excess > 0, axis=1, dtype=levels.dtype), 1)
    return threshold + xp.sum(xp.maximum(excess, 0), axis=1) / count, count


def find_trapped(squares: Array, peaks: Array, num_draws: Array) -> Array:
    """For each row and particle, whether it inflates the variance by staying far from the rest."""
    fractions = squares / xp.sum(squares, axis=1, keepdims=True)
    is_persistent = (squares > _PERSISTENCE * num_draws * peaks) & (num_draws >= _MIN_DRAWS)
    excess = xp.where(
        is_persistent, xp.maximum(fractions - _TYPICAL_PARTICLES / peaks.shape[1], 0), 0
    )
    return (excess > 0) & (xp.sum(excess, axis=1, keepdims=True) > _TRAPPED_FRACTION)
