"""ESS, standard errors and R-hat, on AR(1) series with known autocorrelation."""

import jax
import numpy as np
import pytest

from rhmc_jax.diagnostics import moments


def simulate_ar1(correlation, num_draws=400, num_particles=1024, seed=0):
    x = np.random.default_rng(seed).normal(size=(num_draws, num_particles))
    for i in range(1, num_draws):
        x[i] = correlation * x[i - 1] + (1 - correlation**2) ** 0.5 * x[i]
    return x


@jax.jit
def summarize_draws(x):
    index = np.arange(len(x))
    sums = moments.add_block(moments.init_sums(x[:1]), x[:, None], index >= 0, index >= len(x) // 2)
    return jax.tree.map(lambda v: v[0], moments.summarize_sums(sums))


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8, -0.6])
def test_ess_is_the_minimum_over_both_moments(correlation):
    x = 1e3 + 2 * simulate_ar1(correlation)
    estimates, mixing = summarize_draws(x)
    mean_ess, variance_ess = ((1 - r) / (1 + r) * x.size for r in (correlation, correlation**2))
    relative_error = (2 / 1024) ** 0.5  # of a variance from 1,024 particles
    assert abs(estimates.ess / min(mean_ess, variance_ess) - 1) < 4 * relative_error
    assert abs((2 / estimates.mcse) ** 2 / mean_ess - 1) < 4 * relative_error
    assert correlation == 0 or abs(estimates.ess / x.size - 1) > 8 * relative_error
    assert estimates.rhat < 1.001 and not mixing.unmixed and not mixing.drifting


def test_short_stationary_series_are_not_flagged():
    for seed in range(20):
        estimates, mixing = summarize_draws(simulate_ar1(0.2, 8, 2048, seed))
        assert estimates.rhat < 1.02 and not mixing.unmixed and not mixing.drifting


def test_modes_scales_and_drift_are_detected():
    x, group = simulate_ar1(0.5), np.arange(1024) % 2
    assert summarize_draws(x + group)[1].unmixed
    assert summarize_draws(x * (1 + 2 * group))[1].unmixed
    assert summarize_draws(x + np.linspace(0, 0.2, 400)[:, None])[1].drifting


def test_estimates_match_arviz_on_long_series():
    """On long series, ArviZ's estimators without rank normalization have the same estimands."""
    stats = pytest.importorskip("arviz_stats.base").array_stats
    x = simulate_ar1(0.5)
    ess = stats.ess(x.T, method="mean")
    assert abs(summarize_draws(x)[0].ess / ess - 1) < 4 * (2 / 1024) ** 0.5
    for offset in (0, 0.5, 3):
        shifted = x + offset * (np.arange(1024) % 2)
        # Plain R-hat includes the variance of each particle's mean: 3/400 of the variance.
        assert (
            abs(summarize_draws(shifted)[0].rhat / stats.rhat(shifted.T, method="identity") - 1)
            < 0.005
        )
