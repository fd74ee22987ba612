"""The schedule of the stages, the inspection stage and the history."""

import itertools

import numpy as np
import pytest
from adaptation_support import (
    build_transition_result,
    build_warmup_state,
    draw_normal_columns,
    evaluate_gaussian,
)

from rhmc_jax.adaptation import config, history, inspection, schedule
from rhmc_jax.adaptation.stage import update_schedule
from rhmc_jax.backends.cpu.executor import CpuExecutor
from rhmc_jax.sampling.warmup import run_warmup

PARTICLES = evaluate_gaussian(draw_normal_columns(4, 256))


class IndependentExecutor(CpuExecutor):
    """Replaces each transition by independent standard normal draws, and counts the transitions."""

    def evaluate(self, positions):
        return evaluate_gaussian(positions)

    def run_transitions(self, request):
        frame, ensemble, _, num_draws, thin = request
        ensemble = ensemble._replace(iteration=ensemble.iteration + np.uint32(num_draws * thin))
        particles = evaluate_gaussian(draw_normal_columns(4, 256, int(ensemble.iteration)))
        return build_transition_result(frame, ensemble, particles, num_draws * thin)


def run_independent_warmup(num_warmup):
    state = build_warmup_state(PARTICLES, num_warmup)
    executor = IndependentExecutor(state, None, 256, False)  # it reads only `density.layout`
    return run_warmup(executor, state, lambda _: None)


def test_exactly_one_transition_stage_is_due_unless_another_stage_is():
    initial = build_warmup_state(PARTICLES)
    options = {
        "phase_round_count": np.int32([0, 1, 5, 20]),
        "round_count": np.int32([20]),
        "iteration_count": np.int32([20, config.MAX_ITERATIONS]),
        "gradient_count": np.int32([1, config.FIRST_INSPECTION, config.MAX_GRADIENTS]),
        "remaining_fits": np.int32([0, 1]),
        "is_converged": np.array([False, True]),
        "is_fixed_length": np.array([False, True]),
        "should_abort": np.array([False, True]),
    }
    initial = initial._replace(
        scales=initial.scales._replace(width=np.float32(2)), abandoned=PARTICLES
    )
    outcomes = set()
    for values in itertools.product(*options.values()):
        state = update_schedule(initial, **dict(zip(options, values, strict=True)))
        is_due = (schedule.is_burn_in_due(state), schedule.is_tuning_due(state))
        is_preempted = schedule.is_inspection_due(state) | schedule.is_nonlinear_fit_due(state)
        assert sum(is_due) + is_preempted == schedule.is_running(state)
        assert not (schedule.is_running(state) and schedule.is_mode_search_due(state))
        outcomes.add((*is_due, is_preempted))
    assert len(outcomes) == 4


@pytest.mark.parametrize("num_warmup", [0, 1, 2, 40, 41, 42])
def test_num_warmup_is_the_exact_number_of_transitions(num_warmup):
    state = run_independent_warmup(num_warmup)
    assert state.ensemble.iteration == state.schedule.iteration_count == num_warmup
    assert state.schedule.is_converged == (num_warmup >= 40)
    gradients = history.History(*state.history.T).gradients
    assert np.isfinite(gradients).sum() == state.schedule.round_count
    assert np.nanmax(gradients, initial=1) == state.schedule.gradient_count


def test_default_warmup_ends_at_convergence():
    state = run_independent_warmup(None)
    assert state.schedule.is_converged and state.ensemble.iteration < 20


@pytest.mark.parametrize(
    ("gradient_factor", "stalled_rounds", "should_abort"),
    [(1, 100, False), (-1, 100, True), (-1, 0, False)],
    ids=["correct gradient", "wrong gradient", "wrong gradient while the density rises"],
)
def test_inspection_aborts_a_stalled_warmup_with_a_fault(
    gradient_factor, stalled_rounds, should_abort
):
    def evaluate(positions):
        return evaluate_gaussian(positions)._replace(gradient=-gradient_factor * positions)

    count, stage = np.int32(config.FIRST_INSPECTION), inspection.STAGE
    state = build_warmup_state(evaluate(PARTICLES.position))
    state = update_schedule(state, gradient_count=count, stalled_round_count=stalled_rounds)
    assert stage.is_due(state)
    state = stage.update(state, evaluate(stage.request(state)))
    assert stage.is_finished(state) and state.schedule.should_abort == should_abort
    assert (state.schedule.gradient_count, state.schedule.next_inspection) == (count + 1, 2 * count)


def test_history_keeps_every_early_round_and_every_eighth_late_one():
    table = history.init_history(np.dtype("f"))
    for index in np.arange(400, dtype=np.int32):
        table = history.record_round(table, index, history.History(*[index] * 5))
    rounds = table[np.isfinite(table[:, 0]), 0]
    np.testing.assert_array_equal(rounds, [*range(137), *range(143, 400, 8)])
