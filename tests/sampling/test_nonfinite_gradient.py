"""A finite density with a non-finite gradient is not treated as a support boundary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    compute_moment_errors,
    draw_uniform_starts,
    normal_logdensity,
)

import rhmc_jax as rhmc

SETTINGS = {"times": rhmc.times.Triangular(3.0), "step_size": 0.3}


def unused_branch_logdensity(x, threshold):
    """A standard normal whose gradient is NaN below `threshold`."""
    return normal_logdensity(x, 0, 1) + jnp.sum(jnp.where(x > 100, jnp.sqrt(x - threshold), 0))


@pytest.mark.parametrize("threshold", [0.0, 1.5, -2.2], ids=["half", "most", "beyond the starts"])
def test_an_unused_branch_truncates_nothing(threshold):
    result = rhmc.sample(KEY, unused_branch_logdensity, 0.0, args=(threshold,))
    assert_matches_moments(result, 0, 1)
    assert result.draws.dtype == np.float32
    resumed = rhmc.resume(unused_branch_logdensity, result.state, args=(threshold,))
    assert_matches_moments(resumed, 0, 1)
    assert resumed.warmup_gradients < 200


@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.where(x > 100, jnp.log(jnp.maximum(x, 0)), 0),
        lambda x: jnp.where(x > 100, jnp.exp(1000 * x), 0),
        lambda x: jax.lax.scan(lambda _, v: (0, jnp.where(v > 100, v**0.5, 0)), 0, x)[1],
    ],
    ids=["zero divisor", "overflow", "inside scan"],
)
def test_other_singular_branches(term):
    assert_matches_moments(
        rhmc.sample(KEY, lambda x: normal_logdensity(x, 0, 1) + term(x).sum(), np.zeros(4)), 0, 1
    )


def test_support_boundary_with_a_nan_gradient_is_preserved():
    result = rhmc.sample(KEY, lambda x: 2 * jnp.log(jnp.sqrt(x)) - x, 1.0)
    assert_matches_moments(result, 2, np.sqrt(2))
    assert result.findings.blocked > 1e-3 and result.draws.dtype == np.float32


@pytest.mark.slow
def test_nan_gradient_is_reported_first_under_jit():
    def run_sampler(threshold):
        return rhmc.sample(KEY, unused_branch_logdensity, 0.0, args=(threshold,), nonlinear=False)

    result = jax.jit(run_sampler)(-1.0)
    assert np.isnan(result.mean) and result.problems[0].startswith("The gradient is NaN")


def test_run_and_kernel_stay_exact():
    starts = np.abs(draw_uniform_starts(1, 4000))
    output = rhmc.run(
        KEY, unused_branch_logdensity, starts, args=(0.0,), num_iterations=100, **SETTINGS
    )
    algorithm = rhmc.kernel(unused_branch_logdensity, args=(0.0,), **SETTINGS)

    def run_chain(key, start):
        keys = jax.random.split(key, 100)
        return jax.lax.scan(lambda s, k: algorithm.step(k, s), algorithm.init(start), keys)[0]

    states = jax.vmap(run_chain)(jax.random.split(KEY, len(starts)), starts)
    for final_positions in (output.particles, states.position):
        assert (
            compute_moment_errors(final_positions[:, None], 0, 1)[0]
            < 5
            < compute_moment_errors(np.abs(final_positions)[:, None], 0, 1)[0]
        )


def test_unadjusted_run_reports_the_nan_gradient():
    options = {"args": (0.0,), "num_iterations": 10, "adjust": False, **SETTINGS}
    with pytest.raises(RuntimeError, match="non-finite gradient"):
        rhmc.run(KEY, unused_branch_logdensity, np.abs(draw_uniform_starts(1)), **options)
