"""Reversibility, symplecticity and order of the splitting integrators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from rhmc_jax import integrators
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.base import Identity, evaluate_in_frame

MEAN, COVARIANCE = np.array([0.3, -1.0]), np.array([[2.0, 0.6], [0.6, 0.5]])
INITIAL_PHASE = np.array([0.7, -0.4, 0.5, 1.1])  # position, then momentum
INTEGRATOR_NAMES = ["leapfrog", "two_stage", "rotate_kick", "exact_gaussian"]
EULER = integrators.Splitting((1.0, 0.0), (1.0,), integrators.Free())


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def get_integrator(name):
    integrator = getattr(integrators, name)
    return integrator(MEAN, COVARIANCE) if callable(integrator) else integrator


def compute_quartic_logdensity(x):
    return -jnp.sum(x**4) / 4 - (x[0] - x[1]) ** 2 / 2


def compute_gaussian_logdensity(x):
    return -0.5 * (x - MEAN) @ np.linalg.inv(COVARIANCE) @ (x - MEAN)


def integrate_flow(integrator, phase, step_size, step_count, logdensity=compute_quartic_logdensity):
    density = Density.trace(logdensity, Layout.infer(MEAN), ())

    def evaluate_point(z):
        return evaluate_in_frame(lambda x: evaluate_density(density, x), Identity(), z)

    start = evaluate_point(phase[:2, None]), phase[2:, None]
    point, momentum = jax.lax.fori_loop(
        0, step_count, lambda _, s: integrator.step(evaluate_point, *s, step_size), start
    )
    return jnp.concatenate([point.transformed.position, momentum])[:, 0]


integrate_compiled = jax.jit(integrate_flow, static_argnames="logdensity")


def compute_reversal_error(integrator, phase):
    momentum_flip = np.array([1, 1, -1, -1])
    end = integrate_compiled(integrator, phase, 0.2, 10)
    return np.abs(
        momentum_flip * integrate_compiled(integrator, momentum_flip * end, 0.2, 10) - phase
    ).max()


def compute_global_error(integrator, step_count):
    compute_force = jax.jit(jax.grad(compute_quartic_logdensity))
    reference = solve_ivp(
        lambda t, s: [*s[2:], *compute_force(s[:2])], (0, 1), INITIAL_PHASE, rtol=1e-11, atol=1e-11
    )
    return np.linalg.norm(
        integrate_compiled(integrator, INITIAL_PHASE, 1 / step_count, step_count)
        - reference.y[:, -1]
    )


@pytest.mark.parametrize("name", INTEGRATOR_NAMES)
def test_integrator_is_reversible(name):
    for phase in np.random.default_rng(0).normal(size=(20, 4)):
        assert compute_reversal_error(get_integrator(name), phase) < 1e-11


@pytest.mark.parametrize("name", INTEGRATOR_NAMES)
def test_integrator_is_symplectic_and_preserves_volume(name):
    jacobian = np.asarray(
        jax.jit(jax.jacfwd(integrate_flow, 1))(get_integrator(name), INITIAL_PHASE, 0.2, 10)
    )
    form = np.kron([[0, 1], [-1, 0]], np.eye(2))
    np.testing.assert_allclose(jacobian.T @ form @ jacobian, form, atol=1e-11)
    assert np.linalg.det(jacobian) == pytest.approx(1, abs=1e-11)


@pytest.mark.parametrize("name", INTEGRATOR_NAMES)
def test_integrator_is_second_order(name):
    assert np.log2(
        compute_global_error(get_integrator(name), 32)
        / compute_global_error(get_integrator(name), 64)
    ) == pytest.approx(2, abs=0.02)


def test_asymmetric_splitting_is_irreversible_and_first_order():
    assert compute_reversal_error(EULER, INITIAL_PHASE) > 1e-3
    assert np.log2(
        compute_global_error(EULER, 32) / compute_global_error(EULER, 64)
    ) == pytest.approx(1, abs=0.1)


def test_two_stage_has_lower_error_than_leapfrog_at_equal_cost():
    assert compute_global_error(integrators.two_stage, 16) < compute_global_error(
        integrators.leapfrog, 32
    )


def test_gaussian_flow_is_exact_in_one_long_step():
    generator = np.kron([[0, 1], [0, 0]], np.eye(2))
    generator[2:, :2] = -np.linalg.inv(COVARIANCE)
    center = np.append(MEAN, [0, 0])
    actual = integrate_compiled(
        get_integrator("exact_gaussian"), INITIAL_PHASE, 37.0, 1, compute_gaussian_logdensity
    )
    np.testing.assert_allclose(
        actual, center + expm(37 * generator) @ (INITIAL_PHASE - center), atol=1e-10
    )


@pytest.mark.parametrize("name", INTEGRATOR_NAMES)
def test_step_of_size_zero_is_the_identity(name):
    np.testing.assert_array_equal(
        integrate_compiled(get_integrator(name), INITIAL_PHASE, 0.0, 3), INITIAL_PHASE
    )


@pytest.mark.parametrize(
    "covariance", [[1.0, -1.0], [[1, 2], [2, 1]], [[1, 0.5], [0, 1]], np.ones(3), [1, np.nan]]
)
def test_invalid_covariance_raises(covariance):
    with pytest.raises(ValueError, match="covariance"):
        integrators.exact_gaussian(MEAN, covariance)


def test_fit_steps_covers_the_time_with_the_minimum_step_count():
    time = np.random.default_rng(0).exponential(3, 1000)
    step_count, step_size = integrators.fit_steps(jnp.asarray(time), 0.1)
    np.testing.assert_allclose(step_count * step_size, time, rtol=1e-14)
    np.testing.assert_array_equal(step_count, np.ceil(time / 0.1))
    step_count, step_size = integrators.fit_steps(
        jnp.array([0.1 * 3, 0, -1, np.nan, np.inf, 1e12]), 0.1
    )
    assert step_count.tolist() == [3, 1, 1, 1, 1, 1]
    assert np.isnan(step_size).tolist() == [False, False, True, True, True, True]
