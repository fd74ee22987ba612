"""Moments, effective sample sizes and R-hat from running sums, in memory that draws do not grow."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import dot, matmul, xp
from rhmc_jax.core.statistics import estimate_quantile
from rhmc_jax.core.trees import Value

# For the first and the second moment. The second rests on a few particles in the tails.
_RHAT_LIMITS = np.array([[1.01], [1.05]], np.float32)
_CENTER_SAMPLE_SIZE = 15


class Sums(NamedTuple):
    """Power sums of (value − center)/scale for each row. Centering keeps float32 accurate.

    Sums for each particle are kept apart for an early and a late part of the run.
    """

    center: Array  # (rows,)
    scale: Array
    counts: Value  # (2,) draws in each part
    first: Array  # (2, rows, particles)
    second: Array
    third: Array  # (rows,) over all particles and both parts
    fourth: Array
    peaks: Array  # (rows, particles) the largest square


class Estimates(NamedTuple):
    """One entry for each row."""

    mean: Array
    sd: Array
    mcse: Array
    ess: Array
    rhat: Array


class Mixing(NamedTuple):
    """One entry for each row."""

    unmixed: Array  # R-hat exceeds its limit by more than its noise
    drifting: Array  # the ensemble itself moved between the two parts
    kurtosis: Array


def init_sums(rows: Array) -> Sums:
    """No draws yet, with units taken from the ensemble `rows`."""
    # A median, because the mean of a heavy tail can lie far from all but one particle.
    center = estimate_quantile(rows, 0.5, _CENTER_SAMPLE_SIZE)
    scale = xp.mean(xp.abs(rows - center[:, None]), axis=1)
    zeros, pooled = xp.zeros_like(rows), xp.zeros_like(scale)
    parts, counts = xp.stack([zeros, zeros]), np.zeros(2, rows.dtype)
    return Sums(center, xp.where(scale > 0, scale, 1), counts, parts, parts, pooled, pooled, zeros)


def add_block(sums: Sums, block: Array, is_drawn: Array, is_late: Array) -> Sums:
    """Add a block of shape (draws, rows, particles), whose padding repeats its last draw."""
    u = block - sums.center[:, None]
    u *= (is_drawn[:, None] / sums.scale)[..., None]
    parts, square = xp.stack([is_drawn & ~is_late, is_drawn & is_late]).astype(u.dtype), u**2
    return sums._replace(
        counts=sums.counts + xp.sum(parts, axis=1),
        first=sums.first + _sum_parts(parts, u),
        second=sums.second + _sum_parts(parts, square),
        third=sums.third + xp.sum(dot(square, u), axis=0),
        fourth=sums.fourth + xp.sum(dot(square, square), axis=0),
        peaks=xp.maximum(sums.peaks, xp.max(square, axis=0)),
    )


def _sum_parts(parts: Array, block: Array) -> Array:
    return matmul(parts, block.swapaxes(0, 1)).swapaxes(0, 1)


def mark_early(sums: Sums) -> Sums:
    """Count everything so far as early."""

    def merge_parts(parts: Array) -> Array:
        return xp.stack([parts[0] + parts[1], xp.zeros_like(parts[1])])

    counts, first, second = map(merge_parts, (sums.counts, sums.first, sums.second))
    return sums._replace(counts=counts, first=first, second=second)


def summarize_sums(sums: Sums) -> tuple[Estimates, Mixing]:
    """Estimates and mixing, each for the worse of the first and the second central moment.

    Particles are independent, so the variance of their averages gives the standard error with no
    model of the autocorrelation. R-hat is 1/√(1 − ρ), where ρ is the part of the variance that a
    particle keeps from the early part to the late one. Plain R-hat uses the variance of the
    averages instead, which also counts their noise and so raises false alarms on short chains.
    """
    num_rows, num_particles = sums.first.shape[1:]
    length = xp.sum(sums.counts)
    total = length * num_particles
    m1, m2 = (xp.sum(s, axis=(0, 2)) / total for s in (sums.first, sums.second))
    variance = xp.maximum(m2 - m1**2, 0)
    fourth = (sums.fourth - 4 * m1 * sums.third) / total + 6 * m1**2 * m2 - 3 * m1**4
    variances = xp.stack([variance, fourth - variance**2])

    # Shape (moment, part, rows, particles); constants are left out, as only spreads matter.
    parts = xp.stack([sums.first, sums.second - 2 * m1[:, None] * sums.first])
    means = xp.mean(parts, axis=-1)
    early, late = xp.moveaxis(parts - means[..., None], 1, 0)
    ee, ll, el = (
        xp.sum(a * b, axis=-1) / ((num_particles - 1) * variances)
        for a, b in [(early, early), (late, late), (early, late)]
    )
    ess = total * length / (ee + ll + 2 * el)

    n, m = sums.counts
    shift = (means[:, 0] / n - means[:, 1] / m) ** 2 / variances
    ee, ll, el = ee / n**2, ll / m**2, el / (n * m)
    # The largest of this many standard normals stays below this in all but one run in 10,000.
    z = math.sqrt(2 * math.log(2 * num_rows) + 16) * (1 + 6 / num_particles)
    unmixed = el > 1 - _RHAT_LIMITS**-2 + z * xp.sqrt(ee * ll / num_particles).clip(max=0.03)
    drifting = shift > xp.maximum(z**2 * (ee + ll - 2 * el) / num_particles, 0.03**2)
    retained = xp.clip(xp.max(el + shift * n * m / length**2, axis=0), 0, 1)

    sd = sums.scale * xp.sqrt(variance)
    estimates = Estimates(
        mean=sums.center + sums.scale * m1,
        sd=sd,
        mcse=xp.where(sd > 0, sd / xp.sqrt(ess[0]), sd),
        ess=xp.where(sd > 0, xp.fmin(ess[0], xp.where(ess[1] > 0, ess[1], np.nan)), np.nan),
        rhat=1 / xp.sqrt(1 - retained),
    )
    return estimates, Mixing(unmixed.any(axis=0), drifting.any(axis=0), fourth / variance**2)


def sum_squared_deviations(sums: Sums) -> Array:
    """For each row and particle, about the mean of all the particles and in units of `scale`."""
    first, second, length = xp.sum(sums.first, 0), xp.sum(sums.second, 0), xp.sum(sums.counts)
    mean = xp.mean(first, axis=1, keepdims=True) / length
    return second - 2 * mean * first + length * mean**2
