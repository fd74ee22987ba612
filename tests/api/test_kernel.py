import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper_support import (
    KEY,
    MAX_Z_SCORE,
    MIN_CONTROL_Z_SCORE,
    compute_max_z_score,
    draw_normals,
    normal_logdensity,
    record_compilations,
)

import rhmc_jax as rhmc
from rhmc_jax import frames, times

SETTINGS = {"times": times.Triangular(3.0), "step_size": 0.9}
CORRELATION = 0.8


def conditional_logdensity(x, other):
    return normal_logdensity(x, CORRELATION * other, 1 - CORRELATION**2)


def test_kernel_matches_run_with_one_particle():
    frame = frames.Diagonal(np.float32([1, 0]), np.float32([0.5, 2]))
    settings = {"times": times.growing(), "step_size": 1.0, "frame": frame, "persistence": 0.7}
    output = rhmc.run(
        KEY, normal_logdensity, draw_normals(1, 2), num_iterations=12, record=True, **settings
    )
    algorithm = rhmc.kernel(normal_logdensity, **settings)
    state, accepted = algorithm.init(draw_normals(1, 2)[0]), set()
    for expected in np.asarray(output.records)[0]:
        state, info = algorithm.step(KEY, state)
        np.testing.assert_allclose(state.position, expected, atol=1e-4)
        accepted.add(bool(info.is_accepted))
    assert accepted == {True, False}


def test_runs_under_blackjax():
    util = pytest.importorskip("blackjax.util")
    algorithm = rhmc.kernel(lambda x: normal_logdensity(x["a"], 2.0), **SETTINGS)

    def run_chain(key):
        return util.run_inference_algorithm(key, algorithm, 50, initial_position={"a": 0.0})[1]

    states, infos = jax.vmap(run_chain)(jax.random.split(KEY, 4000))
    end = states.position["a"][:, -1]
    assert compute_max_z_score(np.c_[end, end**2], [2, 5]) < MAX_Z_SCORE
    assert infos.acceptance_rate.shape == (4000, 50)


def compute_gibbs_z_score(keep_stale_cache):
    """From exact draws of a correlated pair: x by the kernel, y exactly."""
    block = rhmc.kernel(conditional_logdensity, **SETTINGS)

    def run_sweep(carry, key):
        (state, y), keys = carry, jax.random.split(key)
        if keep_stale_cache:  # keeps the density cached under the last y
            stale = state._replace(is_stale=jnp.array(False))
            state, _ = rhmc.kernel(conditional_logdensity, args=(y,), **SETTINGS).step(
                keys[0], stale
            )
        else:
            state, _ = block.step(keys[0], state, args=(y,))
        return (state, CORRELATION * state.position + 0.6 * jax.random.normal(keys[1])), None

    def run_chain(key, x, y):
        (state, y), _ = jax.lax.scan(
            run_sweep, (block.init(x, args=(y,)), y), jax.random.split(key, 12)
        )
        return jnp.array([state.position**2, state.position * y])

    x, noise = draw_normals(2, 60_000)
    moments = jax.jit(jax.vmap(run_chain))(
        jax.random.split(KEY, 60_000), x, CORRELATION * x + 0.6 * noise
    )
    return compute_max_z_score(moments, [1, CORRELATION])


def test_gibbs_block():
    assert compute_gibbs_z_score(keep_stale_cache=False) < MAX_Z_SCORE
    assert compute_gibbs_z_score(keep_stale_cache=True) > MIN_CONTROL_Z_SCORE


def test_per_call_args_invalidate_the_cached_density():
    algorithm = rhmc.kernel(normal_logdensity, args=(0.0,), **SETTINGS)
    overridden, _ = algorithm.step(KEY, algorithm.init(1.0), args=(5.0,))
    assert overridden.logdensity == pytest.approx(
        float(normal_logdensity(overridden.position, 5.0))
    )
    initial = algorithm.init(overridden.position)._replace(iteration=overridden.iteration)
    after, fresh = (algorithm.step(KEY, state) for state in (overridden, initial))
    assert after[0].position == fresh[0].position
    assert after[1].acceptance_rate == fresh[1].acceptance_rate


def test_new_kernels_share_their_compilations():
    with record_compilations() as compilations:
        for n in (1, 2.5):
            algorithm = rhmc.kernel(
                normal_logdensity, times=times.Fixed(n), step_size=n, args=(draw_normals(5),)
            )
            algorithm.step(KEY, algorithm.step(KEY, algorithm.init(draw_normals(5)))[0])
    assert len(compilations) == 2


def test_invalid_input_raises_or_returns_nan():
    algorithm = rhmc.kernel(normal_logdensity, args=(0.0,), **SETTINGS)
    with pytest.raises(ValueError, match="position holds NaN"):
        algorithm.init(np.nan)
    with pytest.raises(TypeError, match="vmap"):
        algorithm.step(KEY, jax.vmap(algorithm.init)(draw_normals(3)))
    assert np.isnan(algorithm.step(KEY, algorithm.init(1e30))[0].position)
