"""Convergence rates of `minimize`, and the Optax transformation that it is built on."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from paper_support import draw_normals, record_compilations

import rhmc_jax as rhmc
from rhmc_jax import optim, theory

CURVATURES = np.float32([0.01, 0.3, 1])
X0 = np.float32([10, -2, 1])


def compute_quadratic(x, curvatures=CURVATURES):
    return 0.5 * jnp.sum(curvatures * x**2)


def compute_pseudo_huber(x):
    """Convex with quadratic growth 0.01, and strongly non-quadratic."""
    return 0.005 * jnp.sum(x**2) + jnp.sum(jnp.sqrt(1 + x**2) - 1)


def compute_flat_minimum(x):
    """Convex, with no quadratic growth."""
    return jnp.sum(jnp.sqrt(1 + (CURVATURES * x) ** 4) - 1)


def run_optimizer(optimizer, objective, params, step_count):
    def take_step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(objective)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(take_step, (params, optimizer.init(params)), length=step_count)[0]


@pytest.mark.parametrize("mix", [0, 0.4, 1, 5])
def test_one_iteration_converges_at_second_order_to_the_exact_average(mix):
    angle = 3 * np.sqrt(CURVATURES)
    exact = X0 * (2 * (1 - np.cos(angle)) / angle**2 + mix * np.cos(angle)) / (1 + mix)
    coarse, fine = (
        rhmc.minimize(
            compute_quadratic, X0, horizon=3, num_iterations=1, step_size=h, mix=mix
        ).position
        for h in (0.2, 0.1)
    )
    assert np.abs(fine - exact).max() < 2e-3
    assert np.abs(coarse - exact).max() / np.abs(fine - exact).max() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("objective", [compute_quadratic, compute_pseudo_huber])
def test_rate_under_quadratic_growth(objective):
    def satisfies_bound(horizon):
        result = rhmc.minimize(objective, X0, horizon=horizon, num_iterations=20, step_size=0.1)
        values = np.asarray(result.values)
        bounds = [theory.quadratic_growth_bound(0.01, values[0], 20, k) for k in range(21)]
        return (values <= bounds).all()

    assert satisfies_bound(20)
    assert not satisfies_bound(0.5)


@pytest.mark.parametrize(
    "objective", [compute_quadratic, compute_pseudo_huber, compute_flat_minimum]
)
def test_rate_on_convex_functions(objective):
    def satisfies_bound(horizon):
        result = rhmc.minimize(
            objective, X0, horizon=horizon, num_iterations=60, step_size=0.1, mix=1
        )
        values, distance = np.asarray(result.values), np.linalg.norm(X0)
        return (values <= [theory.convex_bound(values[0], distance, k) for k in range(61)]).all()

    assert satisfies_bound(optim.growing())
    assert not satisfies_bound(optim.growing(0.002))


def test_gradient_counts_and_total_time_are_reported():
    result = rhmc.minimize(
        compute_quadratic, X0, horizon=lambda k: k, num_iterations=3, step_size=0.4
    )
    assert result.gradients.tolist() == [1, 4, 9, 17]
    assert result.total_time == pytest.approx(6)
    assert result.value == pytest.approx(float(compute_quadratic(result.position)))


def test_pytrees_under_jit_and_vmap():
    def find_minimum(center, horizon):
        def compute_loss(x, center):
            return compute_quadratic(x["a"] - center) + (x["b"] - 1) ** 2

        settings = {"horizon": horizon, "num_iterations": 30, "step_size": 0.5, "args": (center,)}
        return rhmc.minimize(compute_loss, {"a": X0, "b": 0}, **settings).position

    actual = jax.jit(jax.vmap(find_minimum))(draw_normals(2, 3), np.float32([30, 40]))
    chex.assert_trees_all_close(actual, {"a": draw_normals(2, 3), "b": np.ones(2)}, atol=1e-4)


def test_new_numeric_settings_do_not_recompile():
    with record_compilations() as compiled:
        for n in (1, 2.0):
            settings = {"horizon": optim.growing(n), "step_size": 0.1 * n, "mix": n}
            rhmc.minimize(
                compute_quadratic, n * X0, num_iterations=7, args=(n * CURVATURES,), **settings
            )
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x0": X0 * np.nan}, "x0 holds NaN"),
        ({"x0": X0 * 1e30}, "not finite at x0"),
        ({"horizon": 0}, "horizon must be positive"),
        ({"horizon": 1e12}, "not finite after iteration 1"),
        ({"mix": -1}, "mix must be non-negative"),
        ({"num_iterations": 0}, "num_iterations"),
        ({"step_size": 5, "horizon": 500}, "Lower step_size"),
    ],
)
def test_invalid_input_raises(overrides, message):
    settings = {"x0": X0, "horizon": 3, "num_iterations": 1, "step_size": 0.1} | overrides
    with pytest.raises((ValueError, RuntimeError), match=message):
        rhmc.minimize(compute_quadratic, **settings)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.hamiltonian(0.5, 5, 0.3),
        optax.chain(optax.clip(100), optim.hamiltonian(0.5, 5, 0.3), optax.zero_nans()),
        optax.inject_hyperparams(optim.hamiltonian)(0.5, 5.0, 0.3),
        optax.inject_hyperparams(optim.hamiltonian, static_args="horizon")(0.5, lambda k: 5, 0.3),
    ],
)
def test_optax_iterates_match_minimize(optimizer):
    result = rhmc.minimize(
        compute_quadratic, X0, horizon=5, num_iterations=4, step_size=0.5, mix=0.3
    )
    np.testing.assert_allclose(
        run_optimizer(optimizer, compute_quadratic, X0, 40)[0], result.position, atol=1e-5
    )


def test_new_step_size_applies_from_the_next_trajectory():
    schedule = optax.piecewise_constant_schedule(0.5, {3: 0.1})
    scheduled = optax.inject_hyperparams(optim.hamiltonian)(schedule, 5.0)
    params, state = run_optimizer(scheduled, compute_quadratic, X0, 10)
    expected = run_optimizer(optim.hamiltonian(0.5, 5), compute_quadratic, X0, 10)[0]
    np.testing.assert_allclose(params, expected, atol=1e-6)
    assert state.inner_state.iteration == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64])
@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_are_preserved(dtype, x64):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        params = {"a": (jnp.ones(2, dtype), jnp.ones((), dtype)), "b": None}
        optimizer = optim.hamiltonian(0.1, optim.growing(), 1)
        state = optimizer.init(params)
        updates, after = jax.eval_shape(optimizer.update, params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
