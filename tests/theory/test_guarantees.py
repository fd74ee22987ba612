"""The paper's theorems and lemmas, against the exact KL or an upper bound on it."""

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
)

import rhmc_jax as rhmc
from benchmarks.table2.quadrature import TIME_STEP, QuadratureGrid, log_cosh
from rhmc_jax import theory, times
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.base import Identity, evaluate_in_frame
from rhmc_jax.kernels.transition import compute_energy

RANDOM_TIME_CLASSES = [times.Triangular, times.Exponential]
A, B = 0.1, 3.5
PERTURBED_ALPHA, PERTURBED_M = np.exp(-2 * A), A * B**2 - 1


@pytest.fixture(scope="module")
def grids():
    return {
        "normal": QuadratureGrid(lambda x: x**2 / 2, lambda x: x, 8, 241),
        "log_cosh": QuadratureGrid(log_cosh, np.tanh, 16, 321),
        "perturbed": QuadratureGrid(
            lambda x: x**2 / 2 + A * np.cos(B * x), lambda x: x - A * B * np.sin(B * x), 8, 241
        ),
    }


def compute_exact_kls(grid, initial, schedule, count):
    return np.array(
        [
            grid.compute_kl(distribution)
            for distribution in grid.iterate_rhmc(initial, schedule, count)
        ]
    )


def generate_gaussian_cases():
    rng = np.random.default_rng(0)
    for _ in range(20):
        target = np.exp(rng.uniform(-4, 4, 5))
        yield target, 3 * rng.normal(size=5) * target**0.5, target * np.exp(rng.uniform(-3, 3, 5))


def test_quadrature_reproduces_a_gaussian(grids):
    grid, case = grids["normal"], (1, 2, 0.25)
    initial = grid.make_normal_ratio(2, 0.5)
    assert grid.compute_kl(initial) == pytest.approx(theory.gaussian.kl(*case), rel=1e-6)
    assert grid.compute_w2(initial) == pytest.approx(theory.gaussian.w2(*case), rel=1e-3)
    exact = theory.gaussian.kl_bounds(*case, times.Fixed(0.7), 5).lower  # exact for a fixed time
    np.testing.assert_allclose(
        compute_exact_kls(grid, initial, times.Fixed(0.7), 5), exact, rtol=0.01
    )
    diffused = theory.gaussian.kl(1, 2 / np.e, 1 - 0.75 / np.e**2)
    assert grid.compute_kl(grid.iterate_langevin(initial, 10)[-1]) == pytest.approx(
        diffused, rel=0.01
    )


@pytest.mark.parametrize("time_class", [*RANDOM_TIME_CLASSES, times.EndpointTriangular])
def test_gaussian_bounds_contain_the_exact_kl(grids, time_class):
    expected = compute_exact_kls(
        grids["normal"], grids["normal"].make_normal_ratio(2, 0.5), time_class(2), 5
    )[1:]
    lower, upper = theory.gaussian.kl_bounds(1, 2, 0.25, time_class(2), 5)
    assert (lower[1:] < 1.01 * expected).all() and (expected < upper[1:]).all()


@pytest.mark.parametrize("time_class", RANDOM_TIME_CLASSES)
def test_theorem_1_on_gaussians(time_class):
    for case in generate_gaussian_cases():
        alpha = 1 / case[0].max()
        for scale in (1.5, 2, 10):
            schedule = time_class(scale / alpha**0.5)
            upper = theory.gaussian.kl_bounds(*case, schedule, 20).upper
            for k in range(1, 21):
                assert upper[k] <= theory.talagrand_bound(alpha, upper[0], schedule, k)
            sharp = theory.talagrand_contraction(alpha, schedule, sharp=True)
            assert (upper[1:] <= sharp * upper[:-1]).all()


def test_resonant_fixed_time_violates_the_bound_and_raises():
    lower = theory.gaussian.kl_bounds(1, 2, 1, times.Fixed(np.pi), 10).lower
    assert lower[-1] > theory.talagrand_bound(1, lower[0], times.Triangular(np.pi), 10)
    with pytest.raises(ValueError, match="Triangular or Exponential"):
        theory.talagrand_bound(1, lower[0], times.Fixed(np.pi), 10)


@pytest.mark.parametrize("time_class", RANDOM_TIME_CLASSES)
def test_theorem_1_on_a_target_that_is_not_log_concave(grids, time_class):
    initial = grids["perturbed"].make_normal_ratio(2.5, 0.4)
    plan = theory.plan_talagrand(
        PERTURBED_ALPHA, grids["perturbed"].compute_kl(initial), 0.1, PERTURBED_M, law=time_class
    )
    kls = compute_exact_kls(grids["perturbed"], initial, plan.times, plan.num_iterations)
    factor = theory.talagrand_contraction(PERTURBED_ALPHA, plan.times, PERTURBED_M)
    assert factor == pytest.approx(
        (5 * PERTURBED_ALPHA - PERTURBED_M) / (6 * PERTURBED_ALPHA - 2 * PERTURBED_M)
    )
    assert (kls[1:] <= kls[0] * factor ** np.arange(1, len(kls))).all()
    assert kls[-1] <= plan.kl_bound <= 0.1 < plan.kl_bound / factor


def test_theorem_2_on_gaussians():
    for case in generate_gaussian_cases():
        upper = theory.gaussian.kl_bounds(*case, times.growing(), 60).upper
        for k in range(1, 61):
            assert upper[k] <= theory.log_concave_bound(upper[0], theory.gaussian.w2(*case), k)


@pytest.mark.parametrize("name", ["normal", "log_cosh"])
def test_theorem_2_by_quadrature(grids, name):
    grid = grids[name]
    initial = grid.make_normal_ratio(4, 0.5)
    for k, distribution in enumerate(grid.iterate_rhmc(initial, times.growing(), 30)[1:], 1):
        lyapunov_value = (
            grid.compute_kl(distribution) + (8 / 9) ** k * grid.compute_w2(distribution) ** 2 / 3
        )
        assert lyapunov_value <= theory.log_concave_bound(
            grid.compute_kl(initial), grid.compute_w2(initial), k
        )


def test_theorem_2_with_any_horizons(grids):
    grid, horizons = grids["log_cosh"], [1.02, 2.0, 1.5, 3.0, 3.0]
    distributions = grid.iterate_rhmc(
        grid.make_normal_ratio(4, 0.5), lambda k: times.EndpointTriangular(horizons[k - 1]), 5
    )
    potential = [
        grid.compute_kl(distribution) + (grid.compute_w2(distribution) / horizon) ** 2 / 3
        for distribution, horizon in zip(distributions, [1, *horizons], strict=True)
    ]
    for k in range(1, 6):
        assert potential[k] <= theory.log_concave_contraction(horizons[:k]) * potential[0]
    assert theory.log_concave_contraction([2, 1]) == pytest.approx(8 / 9 * 4)


def test_run_matches_the_quadrature_distribution(grids):
    grid, initial = grids["log_cosh"], 4 + 0.5 * draw_normals(20_000)
    settings = {"times": times.growing(), "num_iterations": 10, "step_size": 0.05, "record": True}
    positions = np.asarray(
        rhmc.run(KEY, lambda x: -jnp.logaddexp(x, -x), initial, **settings).records
    )

    def compute_max_error(schedule):
        masses = grid.target * grid.iterate_rhmc(grid.make_normal_ratio(4, 0.5), schedule, 10)[1:]
        return max(
            compute_max_z_score(g(positions), masses @ g(grid.x))
            for g in (np.positive, np.square, np.cos)
        )

    assert compute_max_error(times.growing()) < MAX_Z_SCORE
    assert compute_max_error(times.growing(1.1)) > MIN_CONTROL_Z_SCORE


def test_plans_satisfy_the_corollaries():
    for kl0, w2, eps in np.exp(np.random.default_rng(0).uniform([0, -3, -12], [8, 5, 0], (50, 3))):
        plan, potential = theory.plan_log_concave(kl0, w2, eps), kl0 + w2**2 / 3
        assert plan.kl_bound <= eps < plan.kl_bound * 9 / 8
        assert plan.total_time <= 19 * np.sqrt(potential / eps)
        plan = theory.plan_talagrand(w2, kl0, eps)
        assert plan.num_iterations == np.ceil(np.log(kl0 / eps) / np.log(6 / 5))
        assert plan.total_time == pytest.approx(plan.num_iterations * 2 / np.sqrt(w2))
    assert theory.plan_talagrand(1, 0, 0.1).num_iterations == 1


def test_run_converges_with_plan_settings():
    plan = theory.plan_talagrand(1, kl0=12.5, eps=1e-6)
    settings = {"times": plan.times, "num_iterations": plan.num_iterations, "step_size": 0.3}
    output = rhmc.run(KEY, normal_logdensity, 5 + draw_normals(4096), **settings)
    assert compute_max_z_score(np.c_[output.particles, output.particles**2], [0, 1]) < MAX_Z_SCORE
    assert output.total_time.max() <= plan.total_time


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (theory.plan_talagrand, (0, 1, 0.1), "alpha"),
        (theory.plan_talagrand, (1, np.inf, 0.1), "kl0"),
        (theory.plan_talagrand, (1, 1, 0), "eps"),
        (theory.plan_talagrand, (1, 1, 0.1, 1), "semi_convexity"),
        (theory.plan_talagrand, (1, 1, 0.1, -0.1), "semi_convexity"),
        (theory.plan_log_concave, (1, -1, 0.1), "w2"),
        (theory.log_concave_contraction, ([1, 0],), "horizons"),
        (theory.convex_bound, (1, np.nan, 3), "distance"),
        (theory.gaussian.kl, (0, 1, 1), "target_variance"),
    ],
)
def test_out_of_range_constant_raises_with_its_name(function, arguments, name):
    with pytest.raises(ValueError, match=name):
        function(*arguments)


def test_lemma_1_the_joint_kl_is_constant():
    """Gauss-Hermite quadrature of E[log ρ₀ − log |Jacobian| + H_t], the KL up to a constant."""
    density = Density.trace(lambda x: -jnp.logaddexp(x, -x), Layout.infer(0.0), ())
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    phases = np.stack(np.meshgrid(2 + 0.5 * nodes, nodes), -1).reshape(-1, 2)

    def evaluate_point(z):
        return evaluate_in_frame(lambda x: evaluate_density(density, x), Identity(), z)

    def integrate_flow(phase, steps):
        def take_step(_, state):
            return rhmc.integrators.two_stage.step(evaluate_point, *state, 0.02)

        point, y = jax.lax.fori_loop(
            0, steps, take_step, (evaluate_point(phase[:1, None]), phase[1:, None])
        )
        return jnp.append(point.transformed.position, y), (
            compute_energy(point, y),
            -point.transformed.logdensity,
        )

    def compute_joint_kl(steps):
        jacobian, (total, potential) = batched_flow_jacobian(phases, steps)
        mass = np.outer(weights, weights).ravel() / (2 * np.pi)
        return mass @ (total[:, 0] - np.log(np.linalg.det(jacobian))), mass @ potential[:, 0]

    batched_flow_jacobian = jax.jit(jax.vmap(jax.jacfwd(integrate_flow, has_aux=True), (0, None)))
    kls, potentials = np.transpose([compute_joint_kl(steps) for steps in (0, 50, 150, 400)])
    assert np.ptp(kls) < 1e-4 and np.ptp(potentials) > 0.1


@pytest.mark.parametrize(
    ("name", "m"), [("normal", 0), ("log_cosh", 0), ("perturbed", PERTURBED_M)]
)
@pytest.mark.parametrize("initial", [(2, 0.5), (0, 0.3), (1, 1.2)])
def test_lemmas_2_and_3_along_one_flow(grids, name, m, initial):
    grid = grids[name]
    distributions = [grid.apply_flow(grid.make_normal_ratio(*initial), node) for node in range(61)]
    kl, w2 = (
        np.array([grid.compute_kl(distribution) for distribution in distributions]),
        np.array([grid.compute_w2(distribution) for distribution in distributions]),
    )
    assert (kl[1:] <= kl[0]).all()

    def compute_slack(node, factor):
        t = TIME_STEP * np.arange(node + 1)
        integral = np.trapezoid((t[-1] - t) * (factor * kl - m / 2 * w2**2)[: node + 1], t)
        return w2[0] ** 2 / 2 + t[-1] ** 2 * kl[0] - w2[node] ** 2 / 2 - integral

    # Exclude the shortest trajectories, for which the quadrature error exceeds the slack.
    assert all(compute_slack(node, 3) > 0 for node in range(5, 61))
    assert any(compute_slack(node, 6) < 0 for node in range(5, 61))
