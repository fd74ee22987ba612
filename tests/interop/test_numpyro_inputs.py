"""The NumPyro adapter keeps NumPyro's validation, and is exact in edge cases."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from interop_support import KEY, MAX_Z_SCORE, compute_moment_z_score
from scipy import special, stats

import rhmc_jax as rhmc

numpyro = pytest.importorskip("numpyro")
dist = numpyro.distributions

DATA = np.array([1.0, 2.0, 0.0, 3.0])
OBSERVED = np.array([True, True, False, True])


def sample_prior(distribution, **options):
    return rhmc.sample_numpyro(KEY, lambda: numpyro.sample("x", distribution()), **options)


def location_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100))), obs=y)


@pytest.mark.parametrize(
    ("distribution", "exact"),
    [
        (lambda: dist.Beta(0.1, 0.1), stats.beta(0.1, 0.1)),
        (lambda: dist.Beta(0.05, 0.02), stats.beta(0.05, 0.02)),
        pytest.param(lambda: dist.Gamma(0.02, 1.0), stats.gamma(0.02), marks=pytest.mark.slow),
    ],
)
def test_mass_at_a_boundary(distribution, exact):
    draws = sample_prior(distribution).draws["x"]
    assert compute_moment_z_score(draws, exact.mean(), exact.var()) < MAX_Z_SCORE
    assert (
        compute_moment_z_score(draws, exact.mean() + 0.1 * exact.std(), exact.var()) > MAX_Z_SCORE
    )


@pytest.mark.slow
def test_a_sparse_dirichlet():
    draws = sample_prior(lambda: dist.Dirichlet(jnp.full(5, 0.1))).draws["x"]
    assert compute_moment_z_score(draws, 0.2, 0.16 / 1.5) < MAX_Z_SCORE
    assert compute_moment_z_score(draws, 0.2, 0.16 / 1.7) > MAX_Z_SCORE


def test_saturation_is_reported_when_float64_is_unavailable():
    def model():
        x = numpyro.sample("x", dist.Beta(0.1, 0.1))
        total, _ = jax.lax.scan(lambda total, v: (total + v, None), jnp.float32(0), x[None])
        numpyro.factor("zero", 0 * total)

    result = rhmc.sample_numpyro(KEY, model, throw=False)
    assert not result.converged and "precision" in result.problems[0]


def test_a_narrow_interval_at_a_large_offset():
    lower = 1.7e9
    interval = dist.constraints.interval(lower, lower + 1)
    result = rhmc.sample(KEY, lambda t: jnp.log(t - lower), lower + 0.5, constraints=interval)
    assert compute_moment_z_score(result.draws - lower, 2 / 3, 1 / 18) < MAX_Z_SCORE


def test_a_deterministic_site_at_a_large_offset():
    def model(start):
        numpyro.deterministic("time", start + numpyro.sample("delay", dist.Normal()))

    result = rhmc.sample_numpyro(KEY, model, 1.7e9)
    assert compute_moment_z_score(result.draws["time"], 1.7e9, 1) < MAX_Z_SCORE


def test_a_half_cauchy_has_draws_and_no_moments():
    def model():
        numpyro.sample("scale", dist.HalfCauchy(1.0))
        numpyro.sample("variance", dist.InverseGamma(1.7, 1.0))
        numpyro.sample("rate", dist.LogNormal())

    result = rhmc.sample_numpyro(KEY, model)
    assert result.converged and result.problems == []
    below_quartile = result.draws["scale"] < np.tan(np.pi / 8)
    assert compute_moment_z_score(below_quartile, 0.25, 3 / 16) < MAX_Z_SCORE
    assert np.isnan([result.mean["scale"], result.sd["scale"], result.mcse["scale"]]).all()
    assert np.isnan(result.sd["variance"]) and np.isfinite(result.mean["variance"])
    assert result.sd["rate"] == pytest.approx(stats.lognorm(1).std(), rel=0.15)
    assert "No mean or sd is reported for scale" in repr(result)


def test_outlier_particle_that_inflates_a_constrained_sd_raises():
    def logdensity(scale):
        """Log-normal, with a narrow spike at 24 that traps particle 7."""
        log_scale = jnp.log(scale)
        spike = 30 - (log_scale - np.log(24)) ** 2
        bulk = -0.5 * ((log_scale - 1.3) / 0.4) ** 2
        return jnp.where(jnp.abs(log_scale - np.log(24)) < 0.02, spike, bulk) - log_scale

    particles = np.exp(np.random.default_rng(0).normal(1.3, 0.4, 512))
    particles[7] = 24
    with pytest.raises(
        rhmc.SamplingError, match=r"trapped, and inflate the sd of .*x .*particle 7"
    ):
        rhmc.sample(KEY, logdensity, particles=particles, constraints=dist.constraints.positive)


def mixture_model(weights):
    components = dist.Normal(jnp.arange(2.0), 1)
    numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components))


def unnormalized_model(labels):
    weights = numpyro.sample("weights", dist.HalfNormal().expand([4]).to_event())
    numpyro.sample("y", dist.Categorical(weights), obs=labels)


def poisson_model(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)


@pytest.mark.parametrize(
    ("model", "argument", "message"),
    [
        (mixture_model, np.array([70.0, 30.0]), "'x'.*invalid probs"),
        (unnormalized_model, np.array([0, 1]), "'y'.*invalid probs"),
        (poisson_model, np.array([1.5, 2.0]), "'y'.*outside the support"),
        (location_model, np.array([1.0, np.nan]), "'y'.*NaN"),
        (location_model, np.ma.masked_equal(DATA, 0), "masked array"),
        (lambda rows: location_model(np.ma.masked_equal(DATA, 0)), 1, "site 'y' is a masked array"),
    ],
)
def test_invalid_parameters_and_data_raise_with_site_name(model, argument, message):
    with pytest.raises(ValueError, match=message):
        rhmc.sample_numpyro(KEY, model, argument)


@pytest.mark.slow
def test_an_invalid_parameter_is_flagged_under_jit():
    result = jax.jit(lambda w: rhmc.sample_numpyro(KEY, mixture_model, w, nonlinear=False))(
        DATA[:2]
    )
    assert not result.converged and "invalid parameter" in result.problems[0]


def test_a_missing_plate_warns():
    def model(y):
        with numpyro.plate("row", 4):
            location_model(y[:, None])

    with pytest.warns(UserWarning, match="Missing a plate"):
        rhmc.sample_numpyro(KEY, model, DATA)


def test_pandas_equals_plain_arrays():
    expected, table = rhmc.sample_numpyro(KEY, location_model, DATA), pd.DataFrame({"y": DATA})
    for model, argument in [
        (location_model, table["y"]),
        (lambda column: location_model(column.values), table["y"]),
        (lambda table: location_model(table["y"]), table),
    ]:
        draws = rhmc.sample_numpyro(KEY, model, argument).draws
        np.testing.assert_allclose(draws["mu"], expected.draws["mu"], atol=1e-4)


def test_series_preserves_its_index():
    series = pd.Series(DATA, index=[3, 2, 1, 0])
    draws = rhmc.sample_numpyro(KEY, lambda y: location_model(y[0]), series).draws["mu"]
    assert (
        compute_moment_z_score(draws, DATA[3], 1)
        < MAX_Z_SCORE
        < compute_moment_z_score(draws, DATA[0], 1)
    )


@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
def test_obs_mask_imputes_the_missing_entries(family):
    forward, inverse = (np.exp, np.log) if family is dist.LogNormal else (np.asarray, np.asarray)

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1000))
        with numpyro.plate("row", 4):
            numpyro.sample("y", family(mu), obs=y, obs_mask=OBSERVED)

    draws = rhmc.sample_numpyro(KEY, model, np.where(OBSERVED, forward(DATA), np.nan)).draws
    assert compute_moment_z_score(draws["mu"], 2, 1 / 3) < MAX_Z_SCORE
    imputed = inverse(draws["y"][..., 2])
    assert (
        compute_moment_z_score(imputed, 2, 4 / 3)
        < MAX_Z_SCORE
        < compute_moment_z_score(imputed, 2, 1)
    )
    np.testing.assert_allclose(inverse(draws["y_unobserved"][0, 0])[OBSERVED], [1, 2, 3], 1e-5)


def circular_model(centre, concentration):
    with numpyro.handlers.reparam(config={"angle": numpyro.infer.reparam.CircularReparam()}):
        numpyro.sample("angle", dist.VonMises(centre, concentration))


def test_a_format_1_checkpoint_of_an_angle_resumes():
    """Commit 220f97d wrote the fixture, with one coordinate for the angle."""
    state = rhmc.load(Path(__file__).with_name("checkpoint_format_1_circular.npz"))
    sines = np.sin(rhmc.sample_numpyro(state, circular_model, 0.0, 30.0).draws["angle"])
    variance = (1 - special.iv(2, 30) / special.i0(30)) / 2
    assert len(sines) == 64
    assert (
        compute_moment_z_score(sines, 0, variance)
        < MAX_Z_SCORE
        < compute_moment_z_score(sines, 0.05, variance)
    )


@pytest.mark.parametrize(("centre", "concentration"), [(3.1, 30.0), (-1.0, 0.5)])
def test_circular_reparam(centre, concentration):
    result = rhmc.sample_numpyro(
        KEY, circular_model, centre, concentration, init={"angle_unwrapped": 1.0}
    )
    offsets = np.asarray(result.draws["angle"]) - centre
    first, second = special.iv([1, 2], concentration) / special.i0(concentration)
    assert compute_moment_z_score(np.sin(offsets), 0, (1 - second) / 2) < MAX_Z_SCORE
    assert compute_moment_z_score(np.cos(offsets), first, (1 + second) / 2 - first**2) < MAX_Z_SCORE
    assert compute_moment_z_score(np.sin(offsets + 0.3), 0, (1 - second) / 2) > MAX_Z_SCORE
