"""Decide when the ensemble has stopped changing, with no window length to choose.

A window lasts until the particles have decorrelated from their positions at its start. It is
stationary if the ensemble's moments then equal those at the start of the stationary windows.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import dot, xp
from rhmc_jax.core.control import apply_if, select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Value


class StationarityWindow(NamedTuple):
    center: Array
    spread: Array
    start: Array  # the standardized particles at its start
    baseline: Value  # the mean and variance of each moment before the first stationary window
    length: Value  # iterations so far
    stationary_count: Value  # consecutive stationary windows before this one
    autocorrelation_time: Value  # in iterations, as the last window estimated it


def init_window(particles: Evaluation, autocorrelation_time: Value) -> StationarityWindow:
    rows, zero = _stack_rows(particles), np.int32(0)
    center = rows.mean(axis=1, keepdims=True)
    spread = abs(rows - center).mean(axis=1, keepdims=True) + np.finfo(rows.dtype).tiny
    baseline = np.zeros((2, 2 * len(rows)), rows.dtype)
    start = _standardize(rows, center, spread)
    return StationarityWindow(center, spread, start, baseline, zero, zero, autocorrelation_time)


def update_window(
    window: StationarityWindow, particles: Evaluation, round_length: Value = 1
) -> StationarityWindow:
    """Return the window after `round_length` more iterations."""
    current = _standardize(_stack_rows(particles), window.center, window.spread)
    old, new = (xp.concatenate([u, u**2]) for u in (window.start, current))
    count, noise, ones = old.shape[1], _estimate_noise(window), xp.ones_like(old[0])
    pairs = [(old, ones), (new, ones), (old, old), (new, new), (old, new)]
    old_mean, new_mean, old_square, new_square, product = (dot(*pair) / count for pair in pairs)
    old_variance, new_variance = old_square - old_mean**2 + 1e-3, new_square - new_mean**2 + 1e-3
    correlation = (2 * (product - old_mean * new_mean) / (old_variance + new_variance)).max()
    initial = xp.stack([old_mean, old_variance])
    baseline = xp.where(window.stationary_count > 0, window.baseline, initial)
    drift = (abs(new_mean - baseline[0]) / xp.sqrt(baseline[1] + new_variance)).max()

    length = window.length + round_length
    is_decorrelated = correlation < config.MAX_CORRELATION + config.CORRELATION_NOISE_FACTOR * noise
    has_ended = is_decorrelated & (length >= config.MIN_WINDOW_DRAWS // count)
    decay = xp.clip(correlation - noise / 2, *config.CORRELATION_RANGE)
    decay **= 1 / length.astype(current.dtype)
    # Stationary windows keep their units, so that each compares with the baseline.
    counters = (0 * length, window.stationary_count + 1, (1 + decay) / (1 - decay))
    following = StationarityWindow(window.center, window.spread, current, baseline, *counters)
    window = select(has_ended, following, window._replace(length=length))
    has_drifted = has_ended & (drift > noise + config.DRIFT_STANDARD_ERRORS * count**-0.5)
    return apply_if(has_drifted, lambda w: init_window(particles, w.autocorrelation_time), window)


def is_stationary(window: StationarityWindow) -> Array:
    """The noisier the tests, the less each window proves, and the more windows it takes."""
    fewest, most = config.STATIONARY_WINDOWS
    extra = int(config.WINDOWS_PER_NOISE * _estimate_noise(window))
    return window.stationary_count >= min(fewest + extra, most)


def _stack_rows(particles: Evaluation) -> Array:
    # The log density reveals narrow directions that no coordinate's marginal does.
    return xp.concatenate([particles.position, particles.logdensity[None]])


def _standardize(rows: Array, center: Array, spread: Array) -> Array:
    limit = config.MAX_STANDARDIZED_VALUE
    return xp.clip((rows - center) / spread, -limit, limit)


def _estimate_noise(window: StationarityWindow) -> float:
    """About the largest of the correlations or drifts, when all are really zero."""
    row_count, particle_count = window.start.shape
    return math.sqrt(2 * math.log(2 * row_count) / particle_count)
