"""The second stage: tune one step size and trajectory length, until the ensemble is stationary."""

import numpy as np
from jax import Array

from rhmc_jax.adaptation import config, kernel_parameters, outliers, stationarity
from rhmc_jax.adaptation.rounds import process_round, request_round
from rhmc_jax.adaptation.schedule import get_round_length, is_tuning_due
from rhmc_jax.adaptation.stage import Stage, WarmupState, update_schedule
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.control import select
from rhmc_jax.kernels.synchronous import KernelParameters, TransitionCounts, TransitionResult
from rhmc_jax.kernels.transition import METROPOLIS


def begin_tuning(state: WarmupState, step_limit: Array) -> WarmupState:
    """Begin tuning after burn-in, or again in a new nonlinear frame."""
    particles, one = state.ensemble.point.untransformed, np.int32(1)
    state = update_schedule(state, phase_round_count=one, is_converged=np.False_)._replace(
        scales=kernel_parameters.reset_scales(state.scales, step_limit),
        outliers=outliers.init_outliers(xp.ones_like(particles.logdensity)),
        window=stationarity.init_window(particles, state.window.autocorrelation_time),
    )
    return state._replace(parameters=_choose_parameters(state))


def _choose_parameters(state: WarmupState) -> KernelParameters:
    age, real = state.schedule.phase_round_count, state.layout.dtype
    # Early step sizes are guesses, so this limit keeps a bad one from costing long trajectories.
    max_steps = 1 + state.schedule.round_count // config.ROUNDS_PER_EXTRA_STEP
    max_steps += config.STEP_RAMP[0] * age + age**2 // config.STEP_RAMP[1]
    step_size, num_steps = kernel_parameters.plan_trajectory(state.scales, max_steps)
    gain = config.FORCE_ACCEPT_GAIN * (1 + state.layout.size**0.5)
    threshold = xp.where(age <= config.FORCE_ACCEPT_ROUNDS, gain, METROPOLIS).astype(real)
    (low, high), multiplier = config.JITTER_EXPONENT_RANGE, state.outliers.step_size_multiplier
    # Where the frame fits, even several steps do not resonate, and vary little.
    rate = xp.interp(state.scales.width, *np.array(config.JITTER_RATES, real).T)
    jitter_exponent = low + (high - low) / (1 + rate * (num_steps - 1)).astype(real)
    return KernelParameters(step_size, multiplier, num_steps, jitter_exponent, threshold)


def _update(before: WarmupState, result: TransitionResult) -> WarmupState:
    state, weights, is_restarted = process_round(before, result, is_burn_in=False)
    (inner, particles), schedule, used = state.ensemble.point, state.schedule, before.parameters
    length = get_round_length(before.schedule)
    rates = TransitionCounts(*(result.counts.mean(axis=1) / length.astype(weights.dtype)))
    scales = kernel_parameters.estimate_widths(state.scales, inner, weights * ~is_restarted)
    scales = kernel_parameters.update_step_size(scales, used.step_size, rates)
    window = stationarity.update_window(state.window, particles, length)
    age = schedule.phase_round_count + 1
    last_drift_round = xp.where(window.stationary_count == 0, age, schedule.last_drift_round)
    state = update_schedule(state, phase_round_count=age, last_drift_round=last_drift_round)
    state = state._replace(scales=scales, window=window)
    parameters = _choose_parameters(state)
    is_converged = (
        stationarity.is_stationary(window)
        # A slow transient also decays slowly below the noise level.
        & (age >= config.MIN_STATIONARY_RATIO * last_drift_round)
        & (abs(xp.log(parameters.step_size / used.step_size)) < config.MAX_STEP_SIZE_CHANGE)
        & ((state.outliers.iterations_unmixed < 0) & ~is_restarted).all()
    )
    # Sampling gets a frame and a step size that were tested together.
    used = used._replace(force_accept_threshold=parameters.force_accept_threshold)
    tested = state._replace(ensemble=result.ensemble, frame=before.frame, parameters=used)
    state = select(is_converged, tested, state._replace(parameters=parameters))
    return update_schedule(state, is_converged=schedule.is_converged | is_converged)


STAGE = Stage(is_tuning_due, request_round, _update, lambda state: ~is_tuning_due(state))
