"""The segment planner, run in NumPy on synthetic draws with a known autocorrelation."""

import numpy as np
import pytest
from adaptation_support import build_warmup_state, draw_normal_columns, evaluate_gaussian

from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.diagnostics import convergence, faults
from rhmc_jax.diagnostics.moments import Estimates
from rhmc_jax.frames.base import Point
from rhmc_jax.kernels.synchronous import DrawBlock, Probes, TransitionCounts, TransitionResult
from rhmc_jax.sampling import segments
from rhmc_jax.sampling.state import State

DIM, COUNT, BLOCK_LENGTH = 2, 256, 32


def build_context(options, autocorrelation_time=1.0, warmed_up=True):
    warmup = build_warmup_state(evaluate_gaussian(draw_normal_columns(DIM, COUNT)))
    layout, ensemble, frame, parameters = warmup[:4]
    flags = (np.float32(autocorrelation_time), np.bool_(warmed_up), np.zeros(DIM, bool))
    state = State(layout, None, ensemble, frame, parameters, *flags)
    nearby = evaluate_gaussian(faults.perturb_positions(frame, ensemble.point, np.float32(1)))
    found = faults.find_faults(layout, ensemble.point, nearby, np.float32(1))
    return segments.Context(state, layout, options, found)


def run_segments(num_draws, target_ess=None, correlation=0.0, get_mean=lambda _: 0, max_retries=3):
    """Sample an AR(1) process whose mean at draw i is `get_mean(i)`.

    Returns:
        The final state, each segment's (end, is_recorded), and all the positions.
    """
    context = build_context(segments.SamplingOptions(num_draws, None, target_ess))
    state = call_in_numpy(segments.init_sampling, context, None, np.int32(max_retries))
    rng, plan, draws = np.random.default_rng(1), [], []
    z = draw_normal_columns(DIM, COUNT)
    while state.accumulator.draw_count < state.segment.end:
        total, segment = state.accumulator, state.segment
        plan.append((int(segment.end), bool(segment.is_recorded)))
        while (length := min(segment.end - total.draw_count, BLOCK_LENGTH)) > 0:
            for _ in range(length):
                z = correlation * z + (1 - correlation**2) ** 0.5 * rng.normal(size=z.shape)
                draws.append(evaluate_gaussian(z + get_mean(len(draws))))
            result = build_block_result(total.ensemble, draws[-length:])
            total = call_in_numpy(segments.accumulate_block, total, segment, result, None)
        state = call_in_numpy(segments.finish_segment, context, state._replace(accumulator=total))
    return state, plan, np.stack([draw.position for draw in draws])


def build_block_result(ensemble, draws):
    last, accepted = draws[-1], np.full(COUNT, len(draws), "f")
    padded = draws + [last] * (BLOCK_LENGTH - len(draws))
    positions, logdensities, _ = map(np.stack, zip(*padded, strict=True))
    counts = np.stack(TransitionCounts(accepted, accepted, *[0 * accepted] * 4))
    block = DrawBlock(positions, np.stack([logdensities] * 3, axis=1))
    ensemble = ensemble._replace(point=Point(last, last))
    return TransitionResult(ensemble, counts, block, Probes(*last[:2]))


def is_converged(state):
    return convergence.get_status(state.report.findings).is_converged


@pytest.mark.parametrize(
    ("num_draws", "expected"), [(45, [(45, True)]), (5, [(5, True), (32, False)])]
)
def test_estimates_use_exactly_the_recorded_draws(num_draws, expected):
    state, plan, positions = run_segments(num_draws)
    assert plan == expected and is_converged(state) and state.recorded.draw_count == num_draws
    estimates, recorded = Estimates(*state.recorded.report.estimates), positions[:num_draws]
    np.testing.assert_allclose(estimates.mean, recorded.mean(axis=(0, 2)), atol=1e-5)
    np.testing.assert_allclose(estimates.sd, recorded.std(axis=(0, 2)), rtol=1e-4)
    last = state.recorded.ensemble.point.untransformed.position
    np.testing.assert_array_equal(last, recorded[-1])


def test_unrecorded_segments_end_when_the_check_passes():
    state, plan, _ = run_segments(32, correlation=0.9)
    assert plan == [(32, True), (64, False)]
    assert is_converged(state) and state.recorded.draw_count == 32


def test_unrecorded_segments_double_up_to_the_limit_if_particles_stay_unmixed():
    state, plan, _ = run_segments(32, get_mean=lambda _: np.arange(COUNT) % 2)
    assert plan == [(32, True), (64, False), (128, False), (256, False), (512, False)]
    assert not is_converged(state) and state.recorded.draw_count == 32


def test_target_ess_extends_the_recorded_draws():
    state, plan, _ = run_segments(10_000, target_ess=200.0 * COUNT)
    assert plan[0] == (32, True) and all(is_recorded for _, is_recorded in plan)
    assert Estimates(*state.recorded.report.estimates).ess.min() >= 200 * COUNT
    # Independent draws need 200. The ESS has a standard error of 9%; allow 4, and the 10% margin.
    assert 200 * 0.64 < plan[-1][0] < 200 * 1.36 * 1.1


def test_target_ess_stops_at_num_draws():
    state, plan, _ = run_segments(50, target_ess=200.0 * COUNT)
    assert plan == [(32, True), (50, True)] and state.report.findings.short_of_target.all()


@pytest.mark.parametrize("max_retries", [0, 3])
def test_draws_with_a_transient_are_discarded_if_a_retry_remains(max_retries):
    state, plan, positions = run_segments(
        40, get_mean=lambda index: 0.5 * (index < 20), max_retries=max_retries
    )
    has_retried = max_retries > 0
    assert plan == [(40, True)] * (1 + has_retried) and is_converged(state) == has_retried
    assert state.discarded_draws == 40 * has_retried
    assert state.remaining_retries == max_retries - has_retried
    mean = Estimates(*state.recorded.report.estimates).mean
    np.testing.assert_allclose(mean, positions[-40:].mean(axis=(0, 2)), atol=1e-5)


def test_a_retry_centers_the_sums_after_the_transient():
    state, _, positions = run_segments(
        40, get_mean=lambda index: 3e3 * (index >= 20), max_retries=1
    )
    sd = Estimates(*state.recorded.report.estimates).sd
    np.testing.assert_allclose(sd, np.float64(positions[-40:]).std(axis=(0, 2)), rtol=1e-3)


def test_persistent_drift_exhausts_the_retries():
    state, plan, _ = run_segments(40, get_mean=lambda index: index / 100, max_retries=2)
    assert plan == [(40, True)] * 3 and state.discarded_draws == 80 and not is_converged(state)


@pytest.mark.parametrize(
    ("thin", "autocorrelation_time", "warmed_up", "expected"),
    [
        (None, 1, True, 1),
        (None, 20, True, 3),
        (None, 1e4, True, 64),
        (None, 20, False, 1),
        (5, 20, True, 5),
    ],
)
def test_default_thin_follows_the_autocorrelation_time(
    thin, autocorrelation_time, warmed_up, expected
):
    context = build_context(
        segments.SamplingOptions(10, thin, None), autocorrelation_time, warmed_up
    )
    assert call_in_numpy(segments.init_sampling, context, None, 0).segment.thin == expected
