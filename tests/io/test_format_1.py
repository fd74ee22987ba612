"""Checkpoints in format 1 (commit 220f97d) load completely, and resume with their stored tuning."""

from pathlib import Path

import chex
import numpy as np
import pytest
from checkpoint_fixtures import RUNS

import rhmc_jax as rhmc

FIXTURES = Path(__file__).with_name("format_1")
AFFINE_TYPES = {"diagonal": rhmc.frames.Diagonal, "low_rank": rhmc.frames.LowRank}


@pytest.mark.parametrize("name", RUNS)
def test_saving_a_loaded_fixture_reproduces_every_array(name, tmp_path):
    rhmc.save(tmp_path / "copy.npz", rhmc.load(FIXTURES / f"{name}.npz"))
    with np.load(FIXTURES / f"{name}.npz") as expected, np.load(tmp_path / "copy.npz") as actual:
        chex.assert_trees_all_equal(dict(actual), dict(expected), strict=True)


@pytest.mark.parametrize("name", RUNS)
def test_the_loaded_frame_maps_the_loaded_particles(name):
    """The stored coordinates agree only if each array is loaded into its original field."""
    state = rhmc.load(FIXTURES / f"{name}.npz")
    assert isinstance(state.frame.affine, AFFINE_TYPES.get(name, rhmc.frames.Dense))
    assert state.frame.is_nonlinear == (name == "nonlinear")
    point = state.ensemble.point
    actual = state.frame.forward(point.transformed.position)[0]
    np.testing.assert_allclose(actual, point.untransformed.position, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_fixture_resumes_without_a_new_warmup(name):
    result = rhmc.resume(RUNS[name][0], rhmc.load(FIXTURES / f"{name}.npz"))
    assert result.converged and result.warmup_gradients == 1
    error, mcse = result.mean["location"] - 3, result.mcse["location"]
    assert np.all(np.abs(error) < 5 * mcse) and np.all(np.abs(error + 0.3) > 5 * mcse)
