"""The nonlinear frame samples funnels and hierarchies accurately with short trajectories."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    assert_matches_moments,
    compute_moment_errors,
    draw_uniform_starts,
)
from scipy import stats

import rhmc_jax as rhmc
from benchmarks import metrics, reliability
from benchmarks.targets import load_target, posteriordb
from rhmc_jax.adaptation import config

SCHOOLS = {  # Rubin (1981)
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def sample_target(target, seed, count=1024):
    starts = draw_uniform_starts(target.dim, count, seed)
    return rhmc.sample(jax.random.key(seed), target.logdensity, particles=starts, args=target.args)


@pytest.mark.parametrize("seed", range(2))
def test_funnel_in_any_order(seed):
    target = load_target("funnel", None).permute_coordinates(seed)
    result = sample_target(target, seed)
    transformed = target.evaluation_transform(np.asarray(result.draws, float))
    assert result.state.frame.is_nonlinear and result.state.parameters.num_steps <= 3
    assert (
        compute_moment_errors(transformed, target.mean, target.sd)[0]
        < 5
        < compute_moment_errors(0.95 * transformed, 0, target.sd)[0]
    )
    neck_fractions = np.mean(transformed[..., target.sd.argmax()] < -6, axis=1)
    assert (
        abs(neck_fractions.mean() - stats.norm.cdf(-2))
        < 5 * neck_fractions.std() / len(neck_fractions) ** 0.5
    )


def wide_funnel_logdensity(x):
    return -0.5 * (x[0] / 2) ** 2 - jnp.sum(0.5 * (x[1:] * jnp.exp(-x[0])) ** 2 + x[0])


@pytest.mark.parametrize("seed", [10, 13, 25])
def test_frame_fitted_far_from_the_neck_is_refitted(seed):
    """At these seeds the first fit alone leaves 0.5% of the trajectories diverging."""
    result = rhmc.sample(
        jax.random.key(seed), wide_funnel_logdensity, particles=draw_uniform_starts(30, seed=seed)
    )
    assert result.findings.diverged < 1e-4
    log_scale = np.asarray(result.draws[..., :1])
    assert (
        compute_moment_errors(log_scale, 0, 2)[0]
        < 5
        < compute_moment_errors(0.95 * log_scale, 0, 2)[0]
    )


@pytest.mark.slow
def test_brownian_motion_has_few_divergences():
    """A frame that is inaccurate in the funnel's neck makes 0.1% of the trajectories diverge."""
    target = load_target("brownian", None)
    assert np.mean([sample_target(target, seed, 512).findings.diverged for seed in range(8)]) < 1e-4


def ridge_logdensity(x, width):
    return -0.5 * (x[0] ** 2 + ((x[1] - x[0] ** 2) / width) ** 2 + ((x[2] - x[0]) / width) ** 2)


@pytest.mark.parametrize("width", [0.1, 0.03, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_narrow_ridges(width, seed):
    result = rhmc.sample(jax.random.key(seed), ridge_logdensity, np.zeros(3, "f"), args=(width,))
    assert result.state.parameters.num_steps <= 2
    assert_matches_moments(result, np.array([0, 1, 0]), np.sqrt([1, 2 + width**2, 1 + width**2]))


def tight_group_logdensity(x):
    """Twenty members, some hundred times closer to their mean than that is known."""
    members = 0.5 * ((x[2:] - x[0]) * jnp.exp(-x[1])) ** 2 + x[1]
    return -0.5 * (x[0] ** 2 + (x[1] + 4) ** 2) - jnp.sum(members)


@pytest.mark.parametrize("seed", range(4))
def test_no_member_of_a_tight_group_becomes_a_parent(seed):
    result = rhmc.sample(jax.random.key(seed), tight_group_logdensity, np.zeros(22, "f"))
    assert list(np.flatnonzero(result.state.frame.nonlinear.coupling.child_mask == 0)) == [0, 1]
    assert_matches_moments(
        result, -4 * np.eye(22)[1], np.sqrt(1 + np.exp(-6) * (np.arange(22) > 1))
    )


def non_centered_rates_logdensity(x, successes):
    logits = x[0] + jnp.exp(x[1]) * x[2:]
    prior = -0.5 * ((x[0] / 3) ** 2 + jnp.exp(2 * x[1]) + jnp.sum(x[2:] ** 2)) + x[1]
    return prior + jnp.sum(successes * logits - 20 * jnp.logaddexp(0, logits))


@pytest.mark.slow
def test_weakly_shared_mean_becomes_a_parent(monkeypatch):
    """As a child of the scale it would be compressed at small scales, which traps particles."""
    rng = np.random.default_rng(0)
    args = (rng.binomial(20, stats.logistic.cdf(0.3 + 0.4 * rng.normal(size=20))).astype("f"),)

    def has_expected_parents(seed):
        options = {"particles": draw_uniform_starts(22, seed=seed), "args": args, "num_draws": 1}
        result = rhmc.sample(jax.random.key(seed), non_centered_rates_logdensity, **options)
        return list(np.flatnonzero(result.state.frame.nonlinear.coupling.child_mask == 0)) == [0, 1]

    # The rate is 0.9 over 40 seeds, so 7 of 10 is 2 standard errors below the expectation.
    assert sum(map(has_expected_parents, range(10))) >= 7
    # Control: without the score for a shared mean, the rate is far lower.
    monkeypatch.setattr(config, "SHARED_MEAN_WEIGHT", 0)
    assert sum(map(has_expected_parents, range(4))) <= 1


@pytest.mark.parametrize("name", ["banana", pytest.param("varying_slopes", marks=pytest.mark.slow)])
def test_data_free_targets(name):
    target = load_target(name, None)
    assert_matches_moments(sample_target(target, 0, 512), target.mean, target.sd)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eight_schools", "centred_schools", "brownian"])
def test_hierarchies_in_any_order(name, monkeypatch):
    monkeypatch.setattr(posteriordb, "read_posteriordb_data", lambda *_: SCHOOLS)
    target = load_target(name, None).permute_coordinates(7)
    result = sample_target(target, 7)
    assert result.state.frame.is_nonlinear and result.state.parameters.num_steps <= 6
    # With some 10,000 effective samples, 0.05 sd is 5 standard errors.
    errors = metrics.compute_errors(target, result.draws)
    assert errors.mean_error < 0.05 and errors.sd_error < 0.1
    assert metrics.compute_errors(target, result.draws + 0.2).mean_error > 0.05


@pytest.mark.slow
def test_nonlinear_frame_is_fitted_under_jit():
    target = load_target("funnel", None)
    result = jax.jit(lambda: sample_target(target, 0))()
    assert (
        result.converged
        and result.state.frame.is_nonlinear
        and result.state.parameters.num_steps <= 3
    )
    transformed = target.evaluation_transform(np.asarray(result.draws, float))
    assert (
        compute_moment_errors(transformed, target.mean, target.sd)[0]
        < 5
        < compute_moment_errors(0.95 * transformed, 0, target.sd)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("setting", [1, 6, 9, 10])
def test_reliability_sample(setting):
    outcomes = [
        reliability.evaluate_fit(reliability.fit_family(setting, seed)) for seed in range(8)
    ]
    assert not any(outcome.is_incorrect or outcome.is_unconverged for outcome in outcomes)
    assert np.mean(np.concatenate([outcome.is_covered for outcome in outcomes])) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 87])
def test_a_frame_fitted_before_a_tail_was_reached_is_refitted(seed):
    """Without the refit, these runs lose the upper 2% of the parent coordinate."""
    result, mean, sd, _ = reliability.fit_family(9, seed)
    assert result.converged and abs(result.mean[0] - mean[0]) < 5 * result.mcse[0]
    assert abs(result.sd[0] / sd[0] - 1) < 5 / np.sqrt(2 * result.ess[0])
