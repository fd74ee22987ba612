"""The asynchronous driver of `run`, compared with exact moments."""

import jax.numpy as jnp
import numpy as np
import pytest
from paper_support import (
    KEY,
    MAX_Z_SCORE,
    MIN_CONTROL_Z_SCORE,
    TIME_DISTRIBUTIONS,
    compute_max_z_score,
    draw_normals,
    normal_logdensity,
)
from scipy import special, stats

import rhmc_jax as rhmc
from benchmarks.table2 import gradient_overhead
from rhmc_jax import frames, integrators, times
from rhmc_jax.kernels.dynamics import Dynamics

VARIANCE = np.float32([0.3, 1, 6])
INITIAL_MEAN, INITIAL_VARIANCE, NUM_ITERATIONS = np.float32([2, -3, 5]), np.float32([1, 0.2, 9]), 6
INITIAL_POSITIONS = INITIAL_MEAN + np.sqrt(INITIAL_VARIANCE) * draw_normals(20_000, 3)


def record_with_info(position, info):
    return position, info


def alternate_times(k):
    return times.Triangular(jnp.where(k % 2 == 1, 1.0, 3.0))


def run_gaussian(**settings):
    settings = {
        "num_iterations": NUM_ITERATIONS,
        "args": (0.0, VARIANCE),
        "record": record_with_info,
    } | settings
    return rhmc.run(KEY, normal_logdensity, INITIAL_POSITIONS, **settings)


def run_exact_flow(schedule, **settings):
    integrator = integrators.exact_gaussian(0, VARIANCE)
    settings = {"step_size": np.inf, "adjust": False, "integrator": integrator} | settings
    return run_gaussian(times=schedule, **settings)


def compute_moment_error(output, mean, second_moment):
    positions = np.asarray(output.records[0])
    return max(
        compute_max_z_score(positions, mean), compute_max_z_score(positions**2, second_moment)
    )


@pytest.mark.parametrize(
    "schedule",
    [
        *(time_class(1.3) for time_class in TIME_DISTRIBUTIONS),
        times.growing(),
        times.chebyshev(1 / 6, 4, NUM_ITERATIONS),
        alternate_times,
    ],
)
def test_moments_match_the_exact_gaussian_recursion(schedule):
    def compute_error(candidate):
        mean, variance = rhmc.theory.gaussian.moments(
            VARIANCE, INITIAL_MEAN, INITIAL_VARIANCE, candidate, NUM_ITERATIONS
        )
        return compute_moment_error(output, mean[1:], (variance + mean**2)[1:])

    output = run_exact_flow(schedule)
    assert compute_error(schedule) < MAX_Z_SCORE
    assert (
        compute_error(lambda k: type(schedule(k))(1.15 * schedule(k).scale)) > MIN_CONTROL_Z_SCORE
    )


def compute_linear_moments(transition, noise):
    """Moments of x when each axis follows (x, y) ← transition·(x, y) + noise·ξ."""
    mean, covariance = (
        np.c_[INITIAL_MEAN, 0 * INITIAL_MEAN],
        np.array([np.diag([v, 1]) for v in INITIAL_VARIANCE]),
    )
    means, second_moments = [], []
    for _ in range(NUM_ITERATIONS):
        mean = np.einsum("aij,aj->ai", transition, mean)
        covariance = transition @ covariance @ transition.mT + noise[:, :, None] * noise[:, None]
        means.append(mean[:, 0])
        second_moments.append(covariance[:, 0, 0] + mean[:, 0] ** 2)
    return np.array(means), np.array(second_moments)


def compute_refreshed_moments(flow, rho):
    return compute_linear_moments(flow * [1, rho], flow[:, :, 1] * np.sqrt(1 - rho**2))


def test_partial_refreshment_matches_exact_moments():
    omega = VARIANCE**-0.5
    cos, sin = np.cos(0.8 * omega), np.sin(0.8 * omega)
    flow = np.array([[cos, sin / omega], [-sin * omega, cos]]).transpose(2, 0, 1)
    output = run_exact_flow(times.Fixed(0.8), persistence=0.7)
    assert compute_moment_error(output, *compute_refreshed_moments(flow, 0.7)) < MAX_Z_SCORE
    assert compute_moment_error(output, *compute_refreshed_moments(flow, 0.6)) > MIN_CONTROL_Z_SCORE


def test_underdamped_langevin_matches_exact_moments():
    h, friction = 0.4, 1.5
    kick = np.array([[[1, 0], [-h / 2 / v, 1]] for v in VARIANCE])
    flow = kick @ [[1, h], [0, 1]] @ kick
    output = run_gaussian(**rhmc.langevin.underdamped(h, friction))
    assert (
        compute_moment_error(output, *compute_refreshed_moments(flow, np.exp(-friction * h)))
        < MAX_Z_SCORE
    )
    assert (
        compute_moment_error(output, *compute_refreshed_moments(flow, np.exp(-friction * h / 2)))
        > MIN_CONTROL_Z_SCORE
    )
    np.testing.assert_allclose(output.total_time, NUM_ITERATIONS * h, rtol=1e-6)


def test_overdamped_langevin_matches_exact_moments():
    def compute_euler_moments(h):
        transition = np.array([np.diag([1 - h / v, 0]) for v in VARIANCE])
        return compute_linear_moments(transition, np.tile([np.sqrt(2 * h), 0], (3, 1)))

    output = run_gaussian(**rhmc.langevin.overdamped(0.2))
    assert compute_moment_error(output, *compute_euler_moments(0.2)) < MAX_Z_SCORE
    assert compute_moment_error(output, *compute_euler_moments(0.22)) > MIN_CONTROL_Z_SCORE
    np.testing.assert_allclose(output.total_time, NUM_ITERATIONS * 0.2, rtol=1e-6)


def test_integrated_time_equals_drawn_time_for_any_step_size():
    single_step, many_steps = (
        run_exact_flow(times.Exponential(1.3), step_size=h) for h in (np.inf, 0.05)
    )
    np.testing.assert_allclose(many_steps.records[0], single_step.records[0], atol=2e-3)
    info = many_steps.records[1]
    tau, steps = np.asarray(info.time), np.asarray(info.num_integration_steps)
    np.testing.assert_array_equal(tau, single_step.records[1].time)
    np.testing.assert_allclose(many_steps.total_time, tau.sum(1), rtol=1e-5)
    np.testing.assert_array_equal(many_steps.needed_gradients, 1 + steps.sum(1))
    np.testing.assert_array_equal(many_steps.particles, many_steps.records[0][:, -1])
    assert (steps * 0.05 > tau - 1e-5).all() and ((steps - 1) * 0.05 < tau + 1e-5).all()
    assert tau.max() > 10 * 1.3


def test_times_are_independent_across_particles_and_iterations():
    tau = np.asarray(run_exact_flow(times.Exponential(1.3)).records[1].time)
    assert stats.kstest(tau[:, 0], stats.expon(scale=1.3).cdf).pvalue > 1e-6
    assert compute_max_z_score(tau[:, 1:] * tau[:, :-1], 1.3**2) < MAX_Z_SCORE
    assert compute_max_z_score(tau[::2] * tau[1::2], 1.3**2) < MAX_Z_SCORE


def compute_skewed_logdensity(x):
    """x₀ is the log of a Gamma(2) variable, and x₁ − x₀ is standard normal."""
    return 2 * x[0] - jnp.exp(x[0]) - 0.5 * (x[1] - x[0]) ** 2


def compute_invariance_error(logdensity=compute_skewed_logdensity, **settings):
    log_gamma = np.log(np.random.default_rng(1).gamma(2, size=20_000))
    initial = np.float32(np.c_[log_gamma, log_gamma + draw_normals(20_000)])
    settings = {"times": times.Triangular(2.5), "step_size": 0.8, "num_iterations": 60} | settings
    final = np.asarray(rhmc.run(KEY, logdensity, initial, **settings).particles)
    assert abs(np.corrcoef(final[:, 0], initial[:, 0])[0, 1]) < 0.1, (
        "final positions must be uncorrelated with initial ones"
    )
    a, b = final[:, 0] - special.digamma(2), final[:, 1] - final[:, 0]
    return compute_max_z_score(
        np.c_[a, a**2, b, b**2, a * b], [0, special.polygamma(1, 2), 0, 1, 0]
    )


PERSISTENT_SETTINGS = {"persistence": 0.95, "times": times.Triangular(5), "step_size": 1.2}
DIAGONAL = frames.Diagonal(np.float32([0.4, 0]), np.float32([0.7, 1.4]))
DENSE = frames.Dense(np.float32([0.4, 0.4]), np.float32([[0.8, 0], [0.7, 1.1]]))


class SinhFrame(frames.Identity):
    """A nonlinear frame with a non-constant Jacobian determinant."""

    def forward(self, z):
        return 2 * jnp.sinh(z / 2), jnp.sum(jnp.log(jnp.cosh(z / 2)), axis=0)

    def inverse(self, x):
        return 2 * jnp.arcsinh(x / 2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        PERSISTENT_SETTINGS,
        pytest.param(
            {"times": times.Exponential(1), "integrator": integrators.two_stage, "frame": DIAGONAL},
            marks=pytest.mark.slow,
        ),
        {"integrator": integrators.rotate_kick, "frame": DENSE, "persistence": 0.6},
        {"times": times.EndpointTriangular(1.5), "frame": SinhFrame()},
    ],
)
def test_invariance_from_exact_draws(settings):
    assert compute_invariance_error(**settings) < MAX_Z_SCORE


def test_invariance_fails_without_metropolis():
    assert compute_invariance_error(adjust=False) > MIN_CONTROL_Z_SCORE


def test_invariance_fails_if_a_rejection_does_not_negate_the_momentum(monkeypatch):
    finish_iteration = Dynamics.finish_iteration

    def finish_without_negation(*arguments):
        point, momentum, info = finish_iteration(*arguments)
        return point, jnp.where(info.is_accepted, momentum, -momentum), info

    monkeypatch.setattr(Dynamics, "finish_iteration", finish_without_negation)
    # A distinct density gives the patched kernel its own jit cache entry.
    assert (
        compute_invariance_error(lambda x: compute_skewed_logdensity(x) + 1, **PERSISTENT_SETTINGS)
        > MIN_CONTROL_Z_SCORE
    )


def test_invariance_with_a_support_boundary():
    initial = np.float32(np.random.default_rng(0).gamma(2, size=20_000))
    settings = {"times": times.Triangular(4), "step_size": 0.5, "num_iterations": 40}
    final = np.asarray(rhmc.run(KEY, lambda x: jnp.log(x) - x, initial, **settings).particles)
    assert final.min() > 0 and (final != initial).mean() > 0.99
    assert compute_max_z_score(np.c_[final, final**2], [2, 6]) < MAX_Z_SCORE


@pytest.mark.parametrize("time_class", TIME_DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("num_iterations", "max_overhead"),
    [(100, 1.6), pytest.param(1000, 1.25, marks=pytest.mark.slow)],
)
def test_gradient_overhead_of_idle_particles_is_bounded(time_class, num_iterations, max_overhead):
    for steps in (3, 8, 25):
        assert (
            1
            <= gradient_overhead.measure_overhead(time_class, num_iterations, steps)
            <= max_overhead
        )
