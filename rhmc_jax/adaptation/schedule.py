"""Which stage is due. The transition stages yield to an inspection and to a nonlinear fit."""

import numpy as np

from rhmc_jax.adaptation import config
from rhmc_jax.adaptation.stage import WarmupSchedule, WarmupState
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.trees import Value


def get_round_length(schedule: WarmupSchedule) -> Value:
    """The transitions of the next round. The first has none, and fits a frame to the starts."""
    length = 1 + schedule.phase_round_count // config.ROUNDS_PER_LENGTH_INCREMENT
    limit = xp.minimum(schedule.max_iterations - schedule.iteration_count, config.MAX_ROUND_LENGTH)
    return (xp.minimum(length, limit) * (schedule.round_count > 0)).astype(np.int32)


def needs_nonlinear_fit(state: WarmupState) -> Value:
    is_wide = state.scales.width > config.NONLINEAR_WIDTH
    return (state.schedule.remaining_fits > 0) & (is_wide | state.frame.is_nonlinear)


def is_running(state: WarmupState) -> Value:
    """Whether warm-up needs more transitions, and has the budget for them."""
    schedule = state.schedule
    is_unfinished = ~schedule.is_converged | needs_nonlinear_fit(state)
    has_budget = schedule.gradient_count < config.MAX_GRADIENTS
    should_run = schedule.is_fixed_length | (is_unfinished & has_budget)
    return (
        should_run & (schedule.iteration_count < schedule.max_iterations) & ~schedule.should_abort
    )


def is_inspection_due(state: WarmupState) -> Value:
    return is_running(state) & (state.schedule.gradient_count >= state.schedule.next_inspection)


def is_nonlinear_fit_due(state: WarmupState) -> Value:
    schedule, (drifting, stationary) = state.schedule, config.ROUNDS_BETWEEN_FITS
    elapsed = xp.minimum(schedule.phase_round_count, schedule.round_count - schedule.last_fit_round)
    has_waited = elapsed >= xp.where(schedule.is_converged, stationary, drifting)
    return is_running(state) & needs_nonlinear_fit(state) & has_waited


def is_burn_in_due(state: WarmupState) -> Value:
    return is_running(state) & (state.schedule.phase_round_count == 0) & ~is_inspection_due(state)


def is_tuning_due(state: WarmupState) -> Value:
    should_yield = is_inspection_due(state) | is_nonlinear_fit_due(state)
    return is_running(state) & (state.schedule.phase_round_count > 0) & ~should_yield


def is_mode_search_due(state: WarmupState) -> Value:
    has_candidates = xp.isfinite(state.abandoned.logdensity).any()
    return ~is_running(state) & state.schedule.is_converged & has_candidates
