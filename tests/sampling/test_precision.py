"""Where float32 changes the answer, `sample` switches to float64 or reports precision first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    build_normal_args,
    build_regression_problem,
    draw_uniform_starts,
    normal_logdensity,
    regression_logdensity,
)
from scipy import special

import rhmc_jax as rhmc

ELAPSED = np.linspace(0, 600, 200)
TIMESTAMPS = 1.7e9 + ELAPSED
SIGNAL = 0.01 * ELAPSED + 0.1 * np.random.default_rng(0).normal(size=200)
SLOPE = (ELAPSED @ SIGNAL / (ELAPSED @ ELAPSED), 0.1 / np.linalg.norm(ELAPSED))  # mean and sd


def trend_logdensity(slope, times):
    return normal_logdensity(SIGNAL, slope * (times - times[0]), 0.1)


def compute_grid_moments(logdensity, grid):
    weights = special.softmax(logdensity)
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def assert_switched_to_float64(result, mean, sd):
    assert_matches_moments(result, mean, sd)
    assert np.all(np.abs(result.mean - mean) < 5 * result.mcse)
    assert result.draws.dtype == result.mean.dtype == np.float64
    assert not jax.config.jax_enable_x64 and jnp.zeros(1).dtype == np.float32


def assert_precision_reported(result):
    assert not result.converged and "precision" in result.problems[0]


def test_float32_is_kept_where_it_suffices():
    args, mean, sd = build_regression_problem(1000, 3, 1.0)
    result = rhmc.sample(
        KEY, regression_logdensity, np.zeros(4), args=jax.tree.map(np.float64, args)
    )
    assert_matches_moments(result, mean, sd)
    assert result.draws.dtype == np.float32


def test_timestamps_in_args_or_captured():
    assert_switched_to_float64(rhmc.sample(KEY, trend_logdensity, 0.0, args=(TIMESTAMPS,)), *SLOPE)

    def shifted_trend_logdensity(slope):
        return normal_logdensity(SIGNAL, slope * TIMESTAMPS - slope * 1.7e9, 0.1)

    jitted = jax.jit(shifted_trend_logdensity)
    before = jitted(0.01)  # leaves a float32 copy of the timestamps in JAX's caches
    for logdensity in (shifted_trend_logdensity, jitted):
        assert_switched_to_float64(rhmc.sample(KEY, logdensity, 0.0), *SLOPE)
    assert shifted_trend_logdensity(jnp.float32(0.01)).dtype == before.dtype == np.float32


@pytest.mark.parametrize(
    "count",
    [np.full(4, 5 * 10**9), np.full(4, 3 * 10**9), 5 * 10**9],
    ids=["wraps to positive", "wraps to negative", "Python integer"],
)
def test_integers_beyond_32_bits(count):
    result = rhmc.sample(
        KEY, lambda x, n: normal_logdensity(x, jnp.log(n), 1), np.zeros(4), args=(count,)
    )
    assert_switched_to_float64(result, np.log(count), 1)


def shifted_logdensity(x, mean, sd, constant, restored):
    return jax.lax.optimization_barrier(normal_logdensity(x, mean, sd) - constant) + restored


@pytest.mark.parametrize(
    "numbers", [(0, 1, 1e8, 0), (1e6, 1e-2, 0, 0), (1e5, 0.1, 0, 0), (0, 1, 1e8, 1e8)]
)
def test_large_constants_and_offsets(numbers):
    result = rhmc.sample(KEY, shifted_logdensity, np.zeros(2), args=tuple(map(float, numbers)))
    assert_switched_to_float64(result, *numbers[:2])


def underflowing_logdensity(x, offset):
    """A standard normal. With an `offset` of 86, float32 underflows beyond 1.1 sds."""
    return jnp.log(0.5 * jnp.exp(-offset - x**2 / 2))  # XLA may cancel a bare log of an exp


@pytest.mark.parametrize("offset", [86.0, 120.0], ids=["in the tails", "at every start"])
def test_underflow_is_no_support_boundary(offset):
    assert_switched_to_float64(rhmc.sample(KEY, underflowing_logdensity, 0.0, args=(offset,)), 0, 1)


def test_float32_particles_start_a_float64_run():
    result = rhmc.sample(
        KEY, shifted_logdensity, particles=draw_uniform_starts(2), args=(0.0, 1.0, 1e8, 0.0)
    )
    assert_switched_to_float64(result, 0, 1)


def test_a_probability_that_rounds_to_one():
    def logdensity(x):
        return jnp.log(1 - jax.nn.sigmoid(x)) + normal_logdensity(x, 17, 2)

    grid = np.linspace(-5, 35, 4001)
    moments = compute_grid_moments(special.log_expit(-grid) - (grid - 17) ** 2 / 8, grid)
    assert_switched_to_float64(rhmc.sample(KEY, logdensity, 0.0), *moments)


def test_float64_run_is_saved_and_resumed_exactly(tmp_path):
    run_sampler = functools.partial(rhmc.sample, KEY, trend_logdensity, 0.0, args=(TIMESTAMPS,))
    rhmc.save(tmp_path / "run", run_sampler().state)
    state = rhmc.load(tmp_path / "run", like=0.0)
    resumed = rhmc.resume(trend_logdensity, state, args=(TIMESTAMPS,))
    np.testing.assert_array_equal(resumed.draws, run_sampler(num_draws=200).draws[:, 100:])
    with pytest.raises(ValueError, match="state is in float64"):
        jax.jit(lambda state: rhmc.resume(trend_logdensity, state, args=(TIMESTAMPS,)))(state)


def test_resume_switches_when_new_data_need_it():
    first = rhmc.sample(KEY, trend_logdensity, 0.0, args=(ELAPSED,))
    assert first.draws.dtype == np.float32
    assert_switched_to_float64(
        rhmc.resume(trend_logdensity, first.state, args=(TIMESTAMPS,)), *SLOPE
    )


@pytest.mark.slow
def test_precision_is_reported_first_under_jit_and_vmap():
    def run_sampler(offset):
        options = {"args": (offset,), "nonlinear": False, "throw": False}
        return rhmc.sample(KEY, underflowing_logdensity, 0.0, **options)

    results = jax.vmap(jax.jit(run_sampler))(jnp.array([0.0, 86.0]))
    accurate, truncated = (jax.tree.map(lambda v, i=i: v[i], results) for i in range(2))
    assert_matches_moments(accurate, 0, 1)
    assert_precision_reported(truncated)


@pytest.mark.slow
def test_original_data_are_compared_under_jit():
    def run_sampler(key):
        return rhmc.sample(key, trend_logdensity, 0.0, args=(TIMESTAMPS,), nonlinear=False)

    result = jax.jit(run_sampler)(KEY)
    assert_precision_reported(result)
    assert np.isnan(result.mean)


def test_a_density_that_fixes_float32_is_flagged():
    def logdensity(slope, times):
        terms = (SIGNAL - slope * (times - times[0])) ** 2 / 0.02
        return jax.lax.scan(lambda total, v: (total - v, None), jnp.float32(0), terms)[0]

    assert_matches_moments(rhmc.sample(KEY, logdensity, 0.0, args=(ELAPSED,)), *SLOPE)
    assert_precision_reported(rhmc.sample(KEY, logdensity, 0.0, args=(TIMESTAMPS,), throw=False))
    assert_precision_reported(
        rhmc.sample(KEY, lambda x: logdensity(x, jnp.asarray(TIMESTAMPS)), 0.0, throw=False)
    )


def test_random_constants_keep_their_float32_values():
    def get_center():
        return jax.random.normal(jax.random.key(1), (4,))

    result = rhmc.sample(KEY, lambda x: normal_logdensity(x, get_center(), 1), np.zeros(4))
    assert_matches_moments(result, np.asarray(get_center()), 1)


def test_run_kernel_and_minimize_reject_data_that_32_bits_change():
    settings = {"times": rhmc.times.Triangular(1.0), "step_size": 0.1}
    for logdensity, args in [
        (trend_logdensity, (TIMESTAMPS,)),
        (lambda x: normal_logdensity(x, TIMESTAMPS, 1), ()),
        (lambda x, n: normal_logdensity(x, n, 1), (np.array([5 * 10**9]),)),
    ]:
        with pytest.raises(ValueError, match="precision"):
            rhmc.run(
                KEY, logdensity, draw_uniform_starts(1), num_iterations=1, args=args, **settings
            )
        with pytest.raises(ValueError, match="precision"):
            rhmc.kernel(logdensity, args=args, **settings).init(0.0)
        with pytest.raises(ValueError, match="precision"):
            rhmc.minimize(logdensity, 0.0, horizon=1, num_iterations=1, step_size=0.1, args=args)


def test_data_that_are_constant_up_to_rounding_are_accepted():
    spacings = np.diff(np.linspace(0, 1, 11))
    best = rhmc.minimize(
        lambda x: -normal_logdensity(x, spacings, 1),
        0.0,
        horizon=1,
        num_iterations=30,
        step_size=0.1,
    )
    assert best.position == pytest.approx(0.1, abs=1e-4)


def test_data_that_the_density_ignores_are_accepted():
    table = {"y": np.ones(3), "id": np.arange(3) + 5 * 10**9}
    options = {"horizon": 1, "num_iterations": 60, "step_size": 0.1, "args": (table,)}
    best = rhmc.minimize(lambda x, table: -normal_logdensity(x, table["y"], 1), 0.0, **options)
    assert best.position == pytest.approx(1, abs=1e-4)


def test_advice_mentions_only_settings_in_use():
    def get_problem_text(**options):
        args = build_normal_args(1e30, 1e-6, dtype=np.float64)
        result = rhmc.sample(
            KEY, normal_logdensity, np.full(4, 1e30), args=args, throw=False, **options
        )
        assert not result.converged
        return " ".join(result.problems)

    assert not any(
        word in get_problem_text() for word in ("num_warmup", "thin ", "thin.", "float64")
    )
    assert "num_warmup" in get_problem_text(num_warmup=1)
