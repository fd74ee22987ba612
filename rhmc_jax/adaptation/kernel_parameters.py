"""Choose the step size from the rejections, and the integration time from the widest direction."""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import matmul, xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import center_rows
from rhmc_jax.core.trees import Value
from rhmc_jax.kernels.synchronous import TransitionCounts


class TargetScales(NamedTuple):
    """The scales of the target in the frame."""

    step_limit: Value  # the largest step size that keeps the rejections on target
    time_multiplier: Value  # below 1 where boundaries of the support block trajectories
    width: Value  # the largest standard deviation, 1/√α in the theory
    tail_width: Value  # the same for second moments, which mix more slowly under heavy tails
    direction: Value  # of the largest standard deviation
    gradient_norm: Value  # the root mean square


def init_scales(dim: int, dtype: np.dtype) -> TargetScales:
    direction, one = np.cos(np.arange(dim) ** 2.0).astype(dtype), dtype.type(1)  # no pattern
    return TargetScales(one, one, one, one, _normalize(direction), one)


def reset_scales(scales: TargetScales, step_limit: Array) -> TargetScales:
    """Forget what was estimated in another frame, or far from stationarity."""
    one = xp.ones_like(step_limit)
    return scales._replace(step_limit=step_limit, time_multiplier=one, width=one, tail_width=one)


def update_step_size(
    scales: TargetScales, step_size: Array, rates: TransitionCounts
) -> TargetScales:
    """Shorten the step for energy errors, and the time for boundaries, which no finer step avoids.

    Trajectories with a low acceptance count several times. They come from the few particles in
    narrow regions, whose long stays dominate the error however high the mean acceptance is.
    """
    unblocked, rate = 1 - rates.blocked, config.ADAPTATION_RATE
    rejected = unblocked - rates.acceptance + config.LOW_ACCEPTANCE_WEIGHT * rates.low_acceptance
    weighted_rejection_rate = abs(rejected) / (unblocked + 1e-3) + 1e-4
    ideal = step_size
    for _ in range(2):  # the target depends on the step size
        reduction = 1 + xp.minimum(ideal, config.LONG_STEP_SIZE) ** 2 / 2
        factor = xp.cbrt(config.TARGET_REJECTION_RATE / reduction / weighted_rejection_rate)
        ideal = step_size * xp.clip(factor, *config.STEP_SIZE_FACTOR_RANGE)
    time_factor = (unblocked / (1 - config.TARGET_BLOCKED_RATE)) ** rate
    time_factor = xp.clip(time_factor, *config.TIME_FACTOR_RANGE)
    return scales._replace(
        step_limit=xp.minimum(ideal**rate * scales.step_limit ** (1 - rate), config.MAX_STEP_SIZE),
        time_multiplier=xp.minimum(scales.time_multiplier * time_factor, 1),
    )


def estimate_widths(scales: TargetScales, particles: Evaluation, weights: Array) -> TargetScales:
    """Update the widths, and follow the widest direction by power iteration.

    The covariance is estimated as I + E[z (z + g)ᵀ], by Stein's identity, which has no noise
    where the frame fits. The width is read along the direction found in earlier rounds, because
    a direction fitted to this ensemble would overstate it.
    """
    z = center_rows(particles.position, weights)[1]
    residual = (z + particles.gradient) * weights

    def apply_covariance(v: Array) -> Array:
        return v + (matmul(z, matmul(v, residual)) + matmul(residual, matmul(v, z))) / 2

    def update_average(previous: Array, variance: Array, rate: float) -> Array:
        width = xp.sqrt(xp.clip(variance, 1, 1e6))
        return xp.where(xp.isfinite(width), previous + rate * (width - previous), previous)

    direction = scales.direction
    marginal_variance = 1 + (z * residual).sum(axis=1).max()
    variance = xp.fmax((apply_covariance(direction) * direction).sum(), marginal_variance)
    for _ in range(config.POWER_ITERATIONS):
        direction = _normalize(apply_covariance(direction))
    # E[z⁴]/(3·E[z²]), by the same identity.
    excess = (z**2 * z * residual).sum(axis=1) / (3 * (z**2 * weights).sum(axis=1))
    # Where the frame fits the bulk closely, distant particles remain from the start.
    near, far = config.MAX_TAIL_WIDTH_SLOPES
    plausible = xp.minimum(1 + near * (scales.width - 1), far * scales.width)
    tail_variance = xp.minimum(1 + excess.max(), plausible**2)
    is_valid = xp.isfinite(direction).all() & (direction != 0).any()
    return scales._replace(
        width=update_average(scales.width, variance, config.WIDTH_RATE),
        tail_width=update_average(scales.tail_width, tail_variance, config.TAIL_WIDTH_RATE),
        direction=xp.where(is_valid, direction, scales.direction),
        gradient_norm=xp.sqrt((particles.gradient**2 * weights).sum()),
    )


def plan_trajectory(scales: TargetScales, max_steps: Value) -> tuple[Array, Array]:
    """The size and number of steps that rotate the widest direction by a quarter period."""
    width = xp.maximum(scales.tail_width / config.TAIL_WIDTH_TOLERANCE, scales.width)
    time = config.QUARTER_PERIOD * width * scales.time_multiplier
    max_angle = 2 * xp.arctan(scales.step_limit / 2)
    # Rejections that steps this fine do not remove come from jumps or noise: shorten the time.
    useful = config.MAX_STEPS_PER_GRADIENT_LENGTH * (1 + time * scales.gradient_norm)
    max_steps = xp.ceil(
        xp.fmin(useful, max_steps.clip(max=config.MAX_NUM_STEPS).astype(time.dtype))
    )
    num_steps = xp.clip(xp.ceil(time / max_angle - config.STEP_COUNT_TOLERANCE), 1, max_steps)
    return 2 * xp.tan(xp.minimum(max_angle, time / num_steps) / 2), num_steps.astype(np.int32)


def _normalize(vector: Value) -> Array:
    return vector / (xp.sqrt((vector**2).sum()) + np.finfo(vector.dtype).tiny)
