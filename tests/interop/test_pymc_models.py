import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from interop_support import (
    COUNTS,
    GROUP,
    GROUPS,
    KEY,
    MAX_Z_SCORE,
    Y,
    assert_no_compilation,
    compute_chain_z_scores,
    compute_moment_z_score,
)
from scipy import special

import rhmc_jax as rhmc

pm = pytest.importorskip("pymc")

OPTIONS = {"num_particles": 256, "nonlinear": False}
DATA = np.array([1.0, -2.0, 4.0])


def build_conjugate_model():
    with pm.Model(coords={"unit": list("xyz")}) as model:
        top = pm.Gamma("top", 4, 1)
        pm.Uniform("below", 0, top)
        effect = pm.Normal("effect", dims="unit")
        pm.Deterministic("double", 2 * effect, dims="unit")
        pm.Normal("y", effect, observed=pm.Data("data", DATA, dims="unit"), dims="unit")
    return model


@functools.cache
def get_cached_result():
    model = build_conjugate_model()
    return model, rhmc.sample_pymc(KEY, model, **OPTIONS)


def compute_max_z_score(draws, y=DATA):
    return max(
        compute_moment_z_score(draws["top"], 4, 4),
        compute_moment_z_score(draws["below"], 2, 20 / 3 - 4),
        compute_moment_z_score(draws["effect"], y / 2, 0.5),
    )


def test_draws_are_exact_and_labelled():
    _, result = get_cached_result()
    assert set(result.draws) == {"top", "below", "effect", "double"}
    assert result.draws["top"].dtype == np.float32
    assert (
        compute_max_z_score(result.draws)
        < MAX_Z_SCORE
        < compute_max_z_score(result.draws, DATA + 0.1)
    )
    np.testing.assert_allclose(result.draws["double"], 2 * result.draws["effect"])
    assert list(result.to_arviz().posterior["double"].coords["unit"]) == list("xyz")


def test_state_resumes_without_recompiling():
    model, result = get_cached_result()
    uninterrupted = rhmc.sample_pymc(KEY, model, num_draws=200, **OPTIONS)
    rhmc.sample_pymc(result.state, model)
    with assert_no_compilation(), model:
        resumed = rhmc.sample_pymc(result.state)
    np.testing.assert_array_equal(resumed.draws["below"], uninterrupted.draws["below"][:, 100:])


def test_initial_values_are_given_in_constrained_space():
    model, result = get_cached_result()
    particles = jax.tree.map(lambda v: v[:, -1], result.draws)
    assert (
        compute_max_z_score(rhmc.sample_pymc(KEY, model, particles=particles, **OPTIONS).draws)
        < MAX_Z_SCORE
    )
    adapter = pytest.importorskip("rhmc_jax.interop.pymc").build_adapter(model)
    position, _ = adapter.unconstrain({"below": 6.0, "top": 8.0}, adapter.default_position)
    np.testing.assert_allclose([position["top"], position["below"]], np.log([8, 3]), rtol=1e-5)
    with pytest.raises(ValueError, match=r"init\['below'\] is not strictly inside"):
        rhmc.sample_pymc(KEY, model, init={"top": 2.0, "below": 3.0})


def test_unsupported_model_raises():
    with pm.Model(), pytest.raises(ValueError, match=r"\['switch'\] are discrete"):
        pm.Normal("x", pm.Bernoulli("switch", 0.5))
        rhmc.sample_pymc(KEY)
    with pm.Model(), pytest.raises(ValueError, match="Minibatch"):
        pm.Normal("y", pm.Normal("x"), observed=pm.Minibatch(Y, batch_size=2), total_size=len(Y))
        rhmc.sample_pymc(KEY)
    with pytest.raises(TypeError, match=r"pm\.Model"):
        rhmc.sample_pymc(KEY, build_conjugate_model)


def test_invalid_parameters_have_zero_density():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Normal("p"), observed=1)
    logdensity = pytest.importorskip("rhmc_jax.interop.pymc").build_adapter(model).model.logdensity
    assert np.isfinite(logdensity({"p": np.float32(0.5)}))
    assert logdensity({"p": np.float32(1.5)}) == -np.inf


def test_zero_sums_hold_in_float32():
    with pm.Model() as model:
        pm.ZeroSumNormal("z", shape=5)
    logdensity = pytest.importorskip("rhmc_jax.interop.pymc").build_adapter(model).model.logdensity
    position = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    exact = -0.5 * np.sum(position**2 + np.log(2 * np.pi), axis=1)
    np.testing.assert_allclose(jax.jit(jax.vmap(logdensity))({"z": position}), exact, rtol=1e-5)


@pytest.mark.slow
def test_set_data_updates_values_and_shapes():
    with build_conjugate_model():
        first = rhmc.sample_pymc(KEY, **OPTIONS)
        pm.set_data({"data": -DATA})
        assert compute_max_z_score(rhmc.sample_pymc(first.state).draws, -DATA) < MAX_Z_SCORE
        pm.set_data({"data": DATA[:2]}, coords={"unit": list("uv")})
        shorter = rhmc.sample_pymc(KEY, **OPTIONS)
    assert compute_max_z_score(shorter.draws, DATA[:2]) < MAX_Z_SCORE
    assert list(shorter.labels.coords["unit"]) == list("uv")


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "floatx"), [("0", "float64"), ("1", "float32")])
def test_no_global_setting_changes(x64, floatx):
    code = """
import os, sys, jax, rhmc_jax as rhmc
assert not {"pymc", "numpyro", "arviz", "matplotlib"} & set(sys.modules)
settings = lambda: (os.environ.get("XLA_FLAGS"), dict(jax.config.values))
before = settings()
import pymc as pm
with pm.Model():
    pm.HalfNormal("x")
    options = dict(num_particles=16, nonlinear=False)
    result = jax.eval_shape(lambda key: rhmc.sample_pymc(key, **options), jax.random.key(0))
assert result.mean["x"].dtype == "float32"
assert settings() == before
"""
    environment = os.environ | {"JAX_ENABLE_X64": x64, "PYTENSOR_FLAGS": f"floatX={floatx}"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@functools.cache
def sample_hierarchical_reference():
    with pm.Model(coords={"group": GROUPS}) as model:
        mean, spread = pm.Normal("mean", 0, 3), pm.HalfNormal("spread", 2)
        noise = pm.Uniform("noise", 0.2, 3)
        effect = pm.Normal("effect", mean, spread, dims="group")
        pm.Deterministic("ratio", spread / (spread + noise))
        pm.Normal("y", effect[pm.Data("index", GROUP)], noise, observed=Y)
        pm.Multinomial("counts", 15, pm.Dirichlet("mix", np.ones(3) + spread), observed=COUNTS)
        settings = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}
        nuts = pm.sample(10_000, chains=1, nuts_sampler="pymc", target_accept=0.9, **settings)
    return model, {name: values.values[0] for name, values in nuts.posterior.items()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_hierarchical_model_agrees_with_nuts(dtype):
    model, chain = sample_hierarchical_reference()
    with jax.enable_x64(dtype == np.float64):
        draws = jax.device_get(rhmc.sample_pymc(KEY, model, **OPTIONS).draws)
    assert set(draws) == set(chain) and draws["mix"].dtype == dtype
    assert max(compute_chain_z_scores(draws, chain).values()) < MAX_Z_SCORE
    assert (
        compute_chain_z_scores(draws | {"noise": 1.05 * draws["noise"]}, chain)["noise"]
        > MAX_Z_SCORE
    )


def test_large_counts_are_sampled_in_float64():
    counts = np.random.default_rng(0).poisson(20_000, 100)
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Flat("log_rate", initval=10)), observed=counts)
        draws = rhmc.sample_pymc(KEY).draws["log_rate"]
    mean, variance = special.digamma(counts.sum()) - np.log(100), 1 / counts.sum()
    assert compute_moment_z_score(draws, mean, variance) < MAX_Z_SCORE
    assert compute_moment_z_score(draws, mean + 1e-4, variance) > MAX_Z_SCORE


def test_wide_truncation_does_not_bias_the_scale():
    y = np.random.default_rng(0).normal(0, 0.7, 40)
    with pm.Model():
        sigma = pm.HalfFlat("sigma")
        pm.TruncatedNormal("y", 0, sigma, lower=-12, upper=12, observed=y)
        precision = rhmc.sample_pymc(KEY).draws["sigma"] ** -2
    shape, rate = 39 / 2, y @ y / 2
    assert compute_moment_z_score(precision, shape / rate, shape / rate**2) < MAX_Z_SCORE
    assert compute_moment_z_score(precision, 1.05 * shape / rate, shape / rate**2) > MAX_Z_SCORE


def test_a_default_initial_point_that_is_not_finite():
    with pm.Model():
        pm.Normal("cut", shape=2, transform=pm.distributions.transforms.ordered)
        draws = rhmc.sample_pymc(KEY, **OPTIONS).draws["cut"]
    assert (
        compute_moment_z_score(draws, np.array([-1, 1]) / np.pi**0.5, 1 - 1 / np.pi) < MAX_Z_SCORE
    )
    assert compute_moment_z_score(draws, 0, 1) > MAX_Z_SCORE
