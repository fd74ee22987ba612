"""More dimensions than particles, and memory that does not grow with the run."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    build_normal_args,
    build_regression_problem,
    normal_logdensity,
    regression_logdensity,
)

import rhmc_jax as rhmc


def rotated_logdensity(x, basis, sds):
    return -0.5 * jnp.sum((basis.T @ x / sds) ** 2)


def sample_rotated(sds, num_particles, key=KEY):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(len(sds), len(sds))))[0]
    args = (np.float32(basis), np.float32(sds))
    result = rhmc.sample(
        key, rotated_logdensity, np.zeros(len(sds)), args=args, num_particles=num_particles
    )
    assert_matches_moments(result, 0, np.sqrt(basis**2 @ sds**2))
    return result, basis


@pytest.mark.slow
def test_frequencies_at_which_a_fixed_time_would_resonate():
    # Too many for a low-rank frame. They rotate by π and 2π while the widest rotates by π/2.
    sds = 1 / np.repeat([1.0, 2.0, 4.0], 100)
    result, basis = sample_rotated(sds, 256)
    assert isinstance(result.state.frame.affine, rhmc.frames.LowRank)
    along_axes = np.asarray(result.draws) @ basis / sds
    assert np.all((along_axes**2).mean(1).var(0) < 2 / 5)  # five effective samples a particle


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_low_rank_frame_removes_a_few_extreme_directions(seed):
    """Each refit leaves another stiffest direction, so an untested frame and step may diverge."""
    sds = np.concatenate([[1e-2, 1e-2, 0.1, 10, 30], np.ones(295)])
    result, _ = sample_rotated(sds, 256, jax.random.key(seed))
    assert result.state.parameters.num_steps <= 20  # a diagonal frame needs thousands


@pytest.mark.parametrize("seed", range(6))
def test_fewest_particles_get_a_diagonal_frame(seed):
    args = build_normal_args(3, np.geomspace(1e-3, 1e3, 40), dim=40)
    result = rhmc.sample(
        jax.random.key(seed), normal_logdensity, np.zeros(40), args=args, num_particles=16
    )
    assert isinstance(result.state.frame.affine, rhmc.frames.Diagonal)
    assert result.converged
    assert np.all(np.abs(result.mean - 3) < 5 * args[1] / np.sqrt(result.ess.mean()))
    assert np.all(np.abs(result.sd / args[1] - 1) < 5 / np.sqrt(result.ess.mean()))


@pytest.mark.slow
def test_large_precise_regression():
    """On a GPU this is wrong unless matrix products have full precision."""
    args, mean, sd = build_regression_problem(10_000, 100, 0.1)
    assert_matches_moments(
        rhmc.sample(KEY, regression_logdensity, np.zeros(101), args=args, num_draws=32), mean, sd
    )


def measure_peak_megabytes(dim, num_particles, num_draws, check):
    script = f"""
import resource
from sampler_support import *
args = build_normal_args(1e4 if {dim} < 10 else 1, 1 + np.arange({dim}) % 7, dim={dim})
options = dict(num_particles={num_particles}, num_draws={num_draws}, keep="moments")
result = rhmc.sample(KEY, normal_logdensity, np.zeros({dim}), args=args, **options)
mean_error, variance_error = np.abs(result.mean - args[0]), np.abs((result.sd / args[1]) ** 2 - 1)
assert {check}
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    test_directory = Path(__file__).parents[1]
    script = (
        f"import sys; sys.path[:0] = {[str(test_directory), str(test_directory.parent)]}\n{script}"
    )
    process = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE)
    return int(process.stdout) / 1024


requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")


@requires_linux
@pytest.mark.slow
def test_a_hundred_thousand_dimensions():
    accuracy_check = (
        "(mean_error < 6.5 * result.mcse).all() and (result.mcse < 0.03 * args[1]).all() "
        "and (variance_error < 6.5 * np.sqrt(2 / result.ess)).all()"
    )
    # The ensemble takes 100 MB; a d × d array would take 40,000 MB, and the draws 3,300 MB more.
    assert measure_peak_megabytes(100_000, 256, 32, accuracy_check) < 6000


@requires_linux
@pytest.mark.slow
def test_moments_only_memory_is_constant_and_float32_sums_stay_accurate():
    short_peak, long_peak = (
        measure_peak_megabytes(4, 512, n, "(variance_error < 0.01).all()") for n in (1000, 10**5)
    )
    assert long_peak < short_peak + 80  # the draws would take 800 MB
