"""The first stage: move the particles from their starts to the target.

Each particle searches for its own step size, and a large gain in log density is accepted without
the Metropolis test. That makes the ensemble a damped Newton method.
"""

import numpy as np
from jax import Array

from rhmc_jax.adaptation import affine_fit, config, outliers, stationarity, tuning
from rhmc_jax.adaptation.history import init_history
from rhmc_jax.adaptation.kernel_parameters import init_scales, plan_trajectory
from rhmc_jax.adaptation.rounds import process_round, request_round
from rhmc_jax.adaptation.schedule import is_burn_in_due
from rhmc_jax.adaptation.stage import Stage, WarmupSchedule, WarmupState
from rhmc_jax.core.arrays import dot, xp
from rhmc_jax.core.control import apply_if
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import estimate_quantile
from rhmc_jax.core.trees import Layout, Value
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.base import Point
from rhmc_jax.frames.nonlinear import NonlinearFrame, build_identity_nonlinear_frame
from rhmc_jax.kernels.synchronous import EnsembleState, KernelParameters, TransitionRequest


def allocate_nonlinear_frame(particles: Evaluation) -> NonlinearFrame | None:
    """An identity frame, if one can be fitted to an ensemble of this shape."""
    dim, count = particles.position.shape
    can_fit = dim <= config.MAX_NONLINEAR_DIM and count >= config.MIN_NONLINEAR_PARTICLES
    return build_identity_nonlinear_frame(dim, particles.position.dtype) if can_fit else None


def init_warmup(
    layout: Layout,
    ensemble: EnsembleState,
    nonlinear: NonlinearFrame | None,
    num_warmup: Value | None,
) -> WarmupState:
    """The state before burn-in. A particle with a non-finite value starts from another one."""
    particles, real, zero = ensemble.point.untransformed, layout.dtype.type, np.int32(0)
    particles = outliers.replace_particles(particles, ~particles.is_finite, particles.is_finite)
    positions, ones = particles.position, xp.ones_like(particles.logdensity)
    schedule = WarmupSchedule(
        max_iterations=np.int32(config.MAX_ITERATIONS) if num_warmup is None else num_warmup,
        is_fixed_length=np.bool_(num_warmup is not None),
        round_count=zero,
        iteration_count=zero,
        gradient_count=zero + 1,
        phase_round_count=zero,
        last_drift_round=zero,
        stalled_round_count=zero,
        best_logdensity=real(-np.inf),
        next_inspection=np.int32(config.FIRST_INSPECTION),
        remaining_fits=np.int32(0 if nonlinear is None else config.MAX_FITS),
        last_fit_round=zero,
        is_converged=np.False_,
        should_abort=np.False_,
        initial_spread=xp.maximum(abs(positions - positions[:, :1]).mean(axis=1), 1),
        has_unbounded_scale=np.zeros(layout.size, bool),
    )
    # An infinite jitter exponent turns the jitter off.
    step_size, threshold = real(config.NEWTON_STEP_SIZE), real(layout.size**0.5)
    return WarmupState(
        layout,
        ensemble._replace(point=Point(particles, particles)),
        AdaptedFrame(affine_fit.build_identity_frame(positions), nonlinear, np.False_),
        KernelParameters(step_size, ones, zero + 1, real(np.inf), threshold),
        init_scales(layout.size, layout.dtype),
        outliers.init_outliers(ones),
        particles._replace(logdensity=-np.inf * ones),
        stationarity.init_window(particles, real(1)),
        schedule,
        init_history(layout.dtype),
    )


def has_stopped_climbing(schedule: WarmupSchedule) -> Value:
    has_stalled = schedule.stalled_round_count > config.INSPECTION_STALLED_ROUNDS
    return (schedule.phase_round_count > 0) | has_stalled


def limit_initial_steps(starts: Evaluation) -> Array:
    """Step size multipliers that keep the steepest starts from overshooting the target."""
    steepness = abs(starts.gradient).mean(axis=0)
    typical = xp.maximum(estimate_quantile(steepness, 0.5), 1)
    # The part that the frame explains is harmless: on a Gaussian the full step is exact.
    steepness = xp.minimum(steepness, abs(starts.gradient + starts.position).mean(axis=0))
    return xp.sqrt(xp.clip(config.INITIAL_GRADIENT_RATIO * typical / steepness, 1e-12, 1))


def is_equilibrated(particles: Evaluation, weights: Array) -> Array:
    """Whether the mean score is 0, as it is at stationarity."""
    mean_score = (dot(particles.gradient, weights) ** 2).mean()
    return mean_score < config.MAX_MEAN_SCORE + 2 / len(weights)


def _request(state: WarmupState) -> TransitionRequest:
    return request_round(state)._replace(frame=state.frame._replace(nonlinear=None))


def _update(state: WarmupState, result: Value) -> WarmupState:
    state, weights, _ = process_round(state, result, is_burn_in=True)
    particles, schedule = state.ensemble.point.transformed, state.schedule
    searched, is_first = state.outliers.step_size_multiplier, schedule.round_count == 1
    multiplier = apply_if(is_first, lambda _: limit_initial_steps(particles), searched)
    step_limit = config.NEWTON_STEP_SIZE * xp.exp(xp.log(multiplier).mean())
    max_steps = 1 + schedule.round_count // config.ROUNDS_PER_EXTRA_STEP
    _, num_steps = plan_trajectory(state.scales._replace(step_limit=step_limit), max_steps)
    state = state._replace(
        parameters=state.parameters._replace(step_size_multiplier=multiplier, num_steps=num_steps),
        outliers=state.outliers._replace(step_size_multiplier=multiplier),
    )
    has_stalled = schedule.stalled_round_count >= config.MAX_STALLED_ROUNDS
    has_arrived = is_equilibrated(particles, weights) | has_stalled
    has_arrived &= (state.outliers.lag_round_count >= 0).mean() <= config.MAX_LAGGING_FRACTION
    is_over = has_arrived | (schedule.round_count >= config.MAX_BURN_IN_ROUNDS)
    return apply_if(is_over, lambda state: tuning.begin_tuning(state, step_limit), state)


STAGE = Stage(is_burn_in_due, _request, _update, lambda state: ~is_burn_in_due(state))
