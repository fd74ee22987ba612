"""The stationarity test passes a stationary ensemble of any size, and detects a slow drift."""

import numpy as np
import pytest

from rhmc_jax.adaptation import stationarity
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Evaluation


def compute_drift_rate(dim, count, drift):
    """The fraction of 200 windows that fail, if the first mean moves by `drift` sds in each."""
    rng = np.random.default_rng(0)

    def draw_ensemble(window_index):
        x = rng.standard_normal((dim, count), np.float32)
        logdensity = -(x**2).sum(0) / 2
        x[0] += drift * window_index
        return Evaluation(x, logdensity, x)

    window = call_in_numpy(stationarity.init_window, draw_ensemble(0), np.float32(1))
    failure_count = 0
    for window_index in range(1, 201):
        window = call_in_numpy(stationarity.update_window, window, draw_ensemble(window_index), 16)
        failure_count += window.stationary_count == 0
    return failure_count / 200


@pytest.mark.parametrize(("dim", "count"), [(40, 16), (2000, 32), (10, 512)])
def test_false_positives_are_rare_and_a_slow_drift_is_detected(dim, count):
    # The false positive rate should be at most 2%; the limit is 3 standard errors higher.
    assert compute_drift_rate(dim, count, 0) < 0.05
    assert compute_drift_rate(dim, count, 2 / count**0.5) > 0.1


@pytest.mark.parametrize("correlation", [0.5, 0.9])
def test_window_estimates_the_autocorrelation_time_of_an_ar1_process(correlation):
    rng, windows = np.random.default_rng(0), []
    x = rng.standard_normal((1, 4096), np.float32)
    window = stationarity.init_window(Evaluation(x, -(x[0] ** 2) / 2, -x), np.float32(1))
    assert not stationarity.is_stationary(window)
    for _ in range(100):
        x = correlation * x + (1 - correlation**2) ** 0.5 * rng.standard_normal(x.shape, np.float32)
        window = stationarity.update_window(window, Evaluation(x, -(x[0] ** 2) / 2, -x))
        windows.append(window)
    assert any(map(stationarity.is_stationary, windows))
    # The noise correction lowers the estimate by up to 10%, and 4 standard errors add 15%.
    expected = (1 + correlation) / (1 - correlation)
    assert window.autocorrelation_time == pytest.approx(expected, rel=0.25)
