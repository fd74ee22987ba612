"""`evaluate_fit` detects each kind of incorrect result."""

import dataclasses

import numpy as np
import pytest

from benchmarks import reliability


@pytest.fixture(scope="module")
def fit():
    return reliability.fit_edge_case(0, seed=0)


def test_accurate_fit_passes(fit):
    assert reliability.evaluate_fit(fit)[:3] == (False, False, False)


def test_biased_or_nonexistent_moments_are_incorrect(fit):
    for overrides in ({"mean": fit.mean + 0.1 * fit.sd}, {"sd": 1.3 * fit.sd}, {"sd": np.nan}):
        assert reliability.evaluate_fit(fit._replace(**overrides)).is_incorrect


def test_missing_sd_is_counted_separately(fit):
    result = dataclasses.replace(fit.result, sd=np.float32(np.nan))
    assert reliability.evaluate_fit(fit._replace(result=result))[:3] == (False, False, True)
