"""A mode whose particles were restarted is found again if, and only if, it has enough mass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from adaptation_support import build_warmup_state, draw_normal_columns, evaluate_gaussian
from sampler_support import KEY, assert_matches_moments, draw_uniform_starts

import rhmc_jax as rhmc
from rhmc_jax.adaptation import secondary_modes
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.control import select
from rhmc_jax.sampling import warmup

DIM = 4
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]
WHITENING = np.float32(np.geomspace(1, 100, DIM)[:, None] * ROTATION)
OTHER_STAGES = tuple(stage for stage in warmup.STAGES if stage is not secondary_modes.STAGE)


def bimodal_logdensity(x, log_odds):
    """A standard normal at −10, and a narrow, rotated one at 10 with `log_odds`."""
    narrow = -jnp.sum((WHITENING @ (x - 10)) ** 2) / 2 + np.linalg.slogdet(WHITENING)[1]
    return jnp.logaddexp(-jnp.sum((x + 10) ** 2) / 2, narrow + log_odds)


def build_starts():
    positions = draw_uniform_starts(DIM) - 10
    # Far along the narrow mode's longest axis, where progress needs a frame fitted to that mode.
    center = 10 + 15 * ROTATION[0] * np.sign(ROTATION[0].sum())
    positions[1::16] = center + draw_uniform_starts(DIM, 32) / 20
    return positions


def sample_bimodal(log_odds, sample=rhmc.sample):
    return sample(KEY, bimodal_logdensity, particles=build_starts(), args=(log_odds,), throw=False)


@pytest.mark.parametrize("log_odds", [-3.0, 0.0, 3.0])
def test_mode_with_mass_is_restored_and_fails_the_convergence_check(log_odds):
    result = sample_bimodal(log_odds)
    assert any("unmixed" in problem for problem in result.problems)
    assert 0.1 < np.mean(result.draws[..., 0] > 0) < 0.15


def test_mode_is_restored_after_an_interrupt(monkeypatch):
    def interrupt(monitor, label, count, total):
        monitor.is_interrupted = bool(count > 100)

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="Interrupted"):
        patch.setattr("rhmc_jax.io.progress.ProgressMonitor.show_progress", interrupt)
        state = sample_bimodal(0.0, functools.partial(rhmc.sample, num_warmup=200)).state
    assert state.warmed_up and 0.1 < np.mean(state.particles[:, 0] > 0) < 0.15


def test_mode_is_lost_without_the_search(monkeypatch):
    monkeypatch.setattr(warmup, "STAGES", OTHER_STAGES)
    result = sample_bimodal(0.0)
    assert result.converged and np.all(result.draws < 0)


def test_mode_with_negligible_mass_is_ignored():
    assert_matches_moments(sample_bimodal(-14.0), -10, 1)


@pytest.mark.parametrize("barrier", ["low density", "NaN", None])
def test_first_step_keeps_the_points_beyond_a_density_barrier(barrier):
    """Both groups have the same log density, so only the midpoints distinguish them."""
    has_second_mode = barrier is not None

    def evaluate(positions):
        first, second = (evaluate_gaussian(positions, mean=mean) for mean in (0, 20))
        return select(has_second_mode & (second.logdensity > first.logdensity), second, first)

    stage, positions = secondary_modes.STAGE, draw_normal_columns(DIM, 64)
    is_beyond = np.arange(64) % 4 == 0
    offsets = draw_normal_columns(DIM, 64, 1) / 10 - 3
    abandoned = evaluate(offsets + 20 * (is_beyond & has_second_mode))
    state = stage.init(build_warmup_state(evaluate(positions))._replace(abandoned=abandoned))
    midpoints = stage.request(state)
    np.testing.assert_allclose(midpoints, (positions + abandoned.position) / 2)
    response = evaluate(midpoints)
    if barrier == "NaN":
        response.logdensity[is_beyond] = np.nan
    state = call_in_numpy(stage.update, state, response)
    expected = abandoned.position[0, is_beyond] if has_second_mode else abandoned.position[0]
    assert set(state.candidates.position[0]) == set(expected) and not stage.is_finished(state)


def steep_slope_logdensity(x):
    return bimodal_logdensity(x[:-1], 0.0) + 5 * x[-1] - jnp.exp(x[-1])


@pytest.mark.parametrize("seed", range(6))
def test_outliers_from_a_steep_slope_do_not_hide_a_mode(seed):
    slope_starts = draw_uniform_starts(DIM + 1)[:, -1:] * 30
    slope_starts[1::16] /= 30
    starts = np.hstack([build_starts(), slope_starts])
    result = rhmc.sample(
        jax.random.key(seed), steep_slope_logdensity, particles=starts, throw=False
    )
    assert not result.converged and np.any(result.draws[..., 0] > 0)


@pytest.mark.slow
def test_heavy_tail_is_not_a_secondary_mode(monkeypatch):
    def student_logdensity(x):
        return -3 * jnp.sum(jnp.log1p((x - 30) ** 2 / 5))

    def record_search(state):
        searches.append(state)
        return secondary_modes.STAGE.finalize(state)

    searches, stage = [], secondary_modes.STAGE._replace(finalize=record_search)
    monkeypatch.setattr(warmup, "STAGES", (*OTHER_STAGES, stage))
    for seed in range(40):
        starts = 3 * np.random.default_rng(seed).standard_cauchy((16, 2))
        key = jax.random.key(seed)
        rhmc.sample(key, student_logdensity, particles=starts, num_draws=1, throw=False)
    assert len(searches) > 10 and not any(search.is_found for search in searches)


@pytest.mark.slow
def test_search_runs_under_jit():
    sample = jax.jit(rhmc.sample, static_argnames=("logdensity", "throw"))
    assert not sample_bimodal(0.0, sample).converged
    assert_matches_moments(sample_bimodal(-14.0, sample), -10, 1)
