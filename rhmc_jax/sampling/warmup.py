"""The warm-up loop: run each adaptation stage that is due, until none is."""

import functools
from collections.abc import Callable
from typing import Any

from rhmc_jax.adaptation import burn_in, inspection, nonlinear_fit, secondary_modes, tuning
from rhmc_jax.adaptation.stage import Stage, WarmupState, update_schedule
from rhmc_jax.backends.executor import Executor
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.trees import Value
from rhmc_jax.kernels.synchronous import TransitionRequest

STAGES = (burn_in.STAGE, tuning.STAGE, inspection.STAGE, nonlinear_fit.STAGE, secondary_modes.STAGE)


def run_warmup(
    executor: Executor,
    state: WarmupState,
    on_round: Callable[[WarmupState], None],
    is_interrupted: Callable[[], bool] = lambda: False,
) -> WarmupState:
    """Run warm-up from `state`, which comes from `burn_in.init_warmup`.

    `on_round` is called with the state after each round of transitions. Once `is_interrupted`
    returns true, there are no further rounds.
    """

    def run_stage(stage: Stage, state: WarmupState) -> WarmupState:
        def should_continue(local: Any) -> Value:
            return ~executor.call(stage.is_finished, local)

        def step(local: Any) -> Any:
            request = executor.call(stage.request, local)
            if not isinstance(request, TransitionRequest):
                return executor.call(stage.update, local, executor.evaluate(request))
            local = executor.call(stage.update, local, executor.run_transitions(request))
            on_round(local)
            if is_interrupted():  # end the budget, so that the search for a second mode still runs
                return update_schedule(local, max_iterations=local.schedule.iteration_count)
            return local

        local = state if stage.init is None else executor.call(stage.init, state)
        local = executor.run_loop(should_continue, step, local)
        return local if stage.finalize is None else executor.call(stage.finalize, local)

    def run_due_stages(state: WarmupState) -> WarmupState:
        for stage in STAGES:
            if stage.is_applicable(state):
                is_due = executor.call(stage.is_due, state)
                state = executor.apply_if(is_due, functools.partial(run_stage, stage), state)
        return state

    return executor.run_loop(functools.partial(executor.call, _is_any_due), run_due_stages, state)


def _is_any_due(state: WarmupState) -> Value:
    return xp.stack([stage.is_due(state) for stage in STAGES if stage.is_applicable(state)]).any()
