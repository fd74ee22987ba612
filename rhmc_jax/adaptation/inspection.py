"""The stage that aborts a long warm-up if the density has a fault that no budget would remove."""

from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.adaptation.schedule import is_inspection_due
from rhmc_jax.adaptation.stage import Stage, WarmupState, update_schedule
from rhmc_jax.core.density import Evaluation
from rhmc_jax.diagnostics import faults


def _request(state: WarmupState) -> Array:
    return faults.perturb_positions(state.frame, state.ensemble.point, state.parameters.step_size)


def _update(state: WarmupState, nearby: Evaluation) -> WarmupState:
    schedule, step_size = state.schedule, state.parameters.step_size
    found = faults.find_faults(state.layout, state.ensemble.point, nearby, step_size)
    has_collapsed = schedule.has_unbounded_scale.any() & (step_size < config.COLLAPSED_STEP_SIZE)
    has_stalled = schedule.stalled_round_count > config.INSPECTION_STALLED_ROUNDS
    return update_schedule(
        state,
        gradient_count=schedule.gradient_count + 1,
        next_inspection=2 * schedule.gradient_count,
        should_abort=(found.incurable | has_collapsed) & has_stalled,
    )


STAGE = Stage(is_inspection_due, _request, _update, lambda state: ~is_inspection_due(state))
