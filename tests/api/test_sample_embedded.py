"""`sample` inside JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    build_normal_args,
    draw_uniform_starts,
    normal_logdensity,
)
from scipy import stats

import rhmc_jax as rhmc

sample_affine = functools.partial(rhmc.sample, nonlinear=False)


def test_unconverged_run_is_nan_under_jit_and_progress_is_silent(capsys):
    @jax.jit
    @jax.vmap
    def run_sampler(mean):
        def closure_logdensity(x):
            return normal_logdensity(x, mean, 1e-2)

        return sample_affine(KEY, closure_logdensity, jnp.zeros(4), progress=True)

    with jax.checking_leaks():
        results = run_sampler(jnp.array([1.0, 1e6]))
    assert capsys.readouterr().err == ""
    converged, unconverged = (jax.tree.map(lambda v, i=i: v[i], results) for i in range(2))
    assert_matches_moments(converged, 1, 1e-2)
    assert (
        not unconverged.converged
        and np.isnan(unconverged.draws).all()
        and np.isnan(unconverged.mean).all()
    )
    assert results.problems[0].startswith("Run [1]") and "float64" in " ".join(results.problems)


@pytest.mark.slow
def test_scan_resumes_over_changing_data_with_a_target():
    def step(state, mean):
        options = {"keep": "moments", "target_ess": 3e4, "throw": False}
        result = rhmc.resume(normal_logdensity, state, args=(mean, jnp.ones(4)), **options)
        return result.state, (result.mean, result.mcse, result.ess, result.warmup_gradients)

    state = sample_affine(KEY, normal_logdensity, np.zeros(4), args=build_normal_args()).state
    means = jnp.array([0.0, 5.0, 5.0, -3.0])[:, None] * jnp.ones(4)
    _, (mean, mcse, ess, warmup) = jax.lax.scan(step, state, means)
    assert np.all(np.abs(mean - means) < 5 * mcse) and np.all(ess >= 3e4)
    assert (warmup > 1).tolist() == [False, True, False, True]


def test_target_ess_needs_moments_under_jit():
    with pytest.raises(ValueError, match='keep="moments"'):
        jax.jit(
            lambda: sample_affine(
                KEY, normal_logdensity, np.zeros(4), args=build_normal_args(), target_ess=1e3
            )
        )()


@pytest.mark.parametrize("through", ["args", "closure", "init"])
def test_differentiation_error_recommends_run(through):
    def estimate_mean(value):
        if through == "closure":
            return sample_affine(KEY, lambda x: normal_logdensity(x, value, 1), np.zeros(4)).mean[0]
        init, center = (value, 0.0) if through == "init" else (0.0, value)
        return sample_affine(KEY, normal_logdensity, jnp.full(4, init), args=(center, 1.0)).mean[0]

    with pytest.raises(TypeError, match=r"rhmc\.run"):
        jax.grad(estimate_mean)(1.0)


def banana_logdensity(x, curvature):
    return -0.5 * (x[0] / 3) ** 2 - 0.5 * (x[1] - curvature * (x[0] ** 2 - 9)) ** 2


@pytest.mark.slow
def test_each_vmap_batch_member_selects_its_own_frame():
    curvatures = jnp.array([0.0, 0.5])
    results = jax.jit(
        jax.vmap(
            lambda b: rhmc.sample(
                KEY, banana_logdensity, particles=draw_uniform_starts(2), args=(b,)
            )
        )
    )(curvatures)
    assert results.state.frame.is_nonlinear.tolist() == [False, True]
    for index, curvature in enumerate(curvatures.tolist()):
        result = jax.tree.map(lambda v, index=index: v[index], results)
        assert_matches_moments(result, 0, np.array([3, np.sqrt(1 + 162 * curvature**2)]))


@pytest.mark.slow
def test_lowers_for_tpu_in_float32_at_full_precision():
    def run_sampler(key, design):
        return rhmc.sample(key, lambda x: -jnp.sum((design @ x) ** 2), jnp.zeros(4)).mean

    module = jax.export.export(jax.jit(run_sampler), platforms=["tpu"])(
        KEY, jnp.ones((7, 4))
    ).mlir_module()
    products = [
        line_logdensity
        for line_logdensity in module.splitlines()
        if "dot_general" in line_logdensity and "7x" in line_logdensity
    ]
    assert products and all("HIGHEST" in line_logdensity for line_logdensity in products)
    assert "f64" not in module


def line_logdensity(position, x, y):
    residual = (y - position[0] - position[1] * x) * jnp.exp(-position[2])
    prior = jnp.sum((position / jnp.array([1, 1, 0.5])) ** 2)
    return -0.5 * (prior + jnp.sum(residual**2)) - len(y) * position[2]


@pytest.mark.slow
def test_simulation_based_calibration_on_256_data_sets_at_once():
    rng = np.random.default_rng(0)
    true_parameters, x = rng.normal(size=(256, 3)) * [1, 1, 0.5], np.linspace(-1, 1, 40)
    ys = (
        true_parameters[:, :1]
        + true_parameters[:, 1:2] * x
        + np.exp(true_parameters[:, 2:]) * rng.normal(size=(256, 40))
    )

    def run_sampler(key, y):
        result = rhmc.sample(
            key, line_logdensity, jnp.zeros(3), args=(x, y), num_particles=127, num_draws=40
        )
        return result.draws[:, -1], result.mean, result.mcse, result.converged

    draws, mean, mcse, converged = jax.jit(jax.vmap(run_sampler))(jax.random.split(KEY, 256), ys)
    assert converged.mean() >= 0.98

    def compute_uniformity_p_value(draws):
        ranks = np.sum(draws[converged] < true_parameters[converged, None], axis=1)
        return min(stats.chisquare(np.bincount(r // 16, minlength=8)).pvalue for r in ranks.T)

    assert compute_uniformity_p_value(draws) > 1e-3
    assert (
        compute_uniformity_p_value((draws + mean[:, None]) / 2) < 1e-3
    )  # the control: half as wide

    # Given the noise the model is Gaussian, so a grid over it gives every exact mean.
    log_sd = np.linspace(-3, 3, 1201)
    variance, lengths = np.exp(2 * log_sd), np.array([40, x @ x])
    projections = np.stack([ys.sum(1), ys @ x], axis=1)[:, None]
    slopes = projections / (lengths + variance[:, None])
    unexplained = np.sum(ys**2, 1)[:, None] - np.sum(slopes * projections, axis=2)
    log_weight = -unexplained / (2 * variance) - 40 * log_sd - 2 * log_sd**2
    log_weight -= np.log1p(lengths / variance[:, None]).sum(1) / 2
    weight = np.exp(log_weight - log_weight.max(1, keepdims=True))
    weight /= weight.sum(1, keepdims=True)
    exact = np.column_stack([np.einsum("ng,ngk->nk", weight, slopes), weight @ log_sd])
    assert np.all((np.abs(mean - exact) < 5 * mcse)[converged])
