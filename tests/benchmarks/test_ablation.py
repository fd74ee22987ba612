"""The ablation benchmark detects a threshold that matters, and rejects an unknown one."""

from unittest import mock

import pytest

from benchmarks import ablation
from rhmc_jax.adaptation import config


def test_a_variant_changes_the_measurement():
    fit = ablation.build_target_case("banana", None)
    default = ablation.measure_case(fit, range(1))
    with mock.patch.multiple(config, **ablation.parse_variant("MAX_FITS=0; MAX_ITERATIONS=40")):
        affine = ablation.measure_case(fit, range(1))
    assert default.unconverged_count == 0 and affine.cost > 2 * default.cost


def test_an_unknown_threshold_is_rejected():
    with pytest.raises(ValueError, match=r"has no MAX_FIT$"):
        ablation.parse_variant("MAX_FIT=1")
