import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interop_support import (
    COUNTS,
    GROUP,
    KEY,
    MAX_Z_SCORE,
    Y,
    assert_no_compilation,
    compute_chain_z_scores,
    compute_moment_z_score,
)

import rhmc_jax as rhmc
from rhmc_jax.core.density import Labels

numpyro = pytest.importorskip("numpyro")
dist = numpyro.distributions

OPTIONS = {"num_particles": 256, "nonlinear": False}
DATA = np.array([1.0, -2.0, 4.0])


def conjugate_model(size, y, noise=1.0, link="identity"):
    assert link == "identity"
    top = numpyro.sample("top", dist.Gamma(4.0, 1.0))
    numpyro.sample("below", dist.Uniform(0, top))
    with numpyro.plate("unit", size):
        effect = numpyro.sample("effect", dist.Normal())
        numpyro.deterministic("double", 2 * effect)
        numpyro.sample("y", dist.Normal(effect, noise), obs=y)


def run_sampler(y=DATA, noise=1.0, key=KEY, **overrides):
    keywords = {"noise": noise, "link": "identity"}
    options = overrides if isinstance(key, rhmc.State) else OPTIONS | overrides
    return rhmc.sample_numpyro(key, conjugate_model, 3, y, model_kwargs=keywords, **options)


@functools.cache
def get_cached_result():
    return run_sampler()


def compute_max_z_score(draws, y=DATA, noise=1.0):
    shrinkage = 1 / (1 + noise**2)
    return max(
        compute_moment_z_score(draws["top"], 4, 4),
        compute_moment_z_score(draws["below"], 2, 20 / 3 - 4),
        compute_moment_z_score(draws["effect"], shrinkage * y, 1 - shrinkage),
    )


def test_draws_are_exact_and_include_deterministic_sites():
    draws = get_cached_result().draws
    assert set(draws) == {"top", "below", "effect", "double"}
    assert compute_max_z_score(draws) < MAX_Z_SCORE < compute_max_z_score(draws, noise=1.1)
    assert np.all(draws["below"] < draws["top"])
    np.testing.assert_allclose(draws["double"], 2 * draws["effect"])


def test_new_data_does_not_recompile():
    get_cached_result()
    with assert_no_compilation():
        result = run_sampler(DATA + 3, noise=2.0)
    assert compute_max_z_score(result.draws, DATA + 3, 2.0) < MAX_Z_SCORE


def test_plates_name_axes_and_dims_overrides_them():
    assert get_cached_result().labels.dims == {"effect": ["unit"], "double": ["unit"]}
    labels = run_sampler(dims={"double": ["twin"]}, coords={"unit": list("xyz")}).labels
    assert labels.dims == {"effect": ["unit"], "double": ["twin"]}
    assert labels.coords == {"unit": list("xyz")}


def test_state_passed_as_key_resumes(tmp_path):
    rhmc.save(tmp_path / "run", get_cached_result().state)
    resumed = run_sampler(key=rhmc.load(tmp_path / "run"))
    np.testing.assert_array_equal(
        resumed.draws["below"], run_sampler(num_draws=200).draws["below"][:, 100:]
    )
    assert compute_max_z_score(run_sampler(-DATA, key=resumed.state).draws, -DATA) < MAX_Z_SCORE
    with pytest.raises(ValueError, match="another model"):
        rhmc.sample_numpyro(resumed.state, conjugate_model, 2, DATA[:2])
    with pytest.raises(ValueError, match="own particles"):
        run_sampler(key=resumed.state, init={"top": 1.0})


def test_initial_values_are_given_in_constrained_space():
    particles = jax.tree.map(lambda v: v[:, -1], get_cached_result().draws)
    assert compute_max_z_score(run_sampler(particles=particles).draws) < MAX_Z_SCORE
    module = pytest.importorskip("rhmc_jax.interop.numpyro")
    adapter = module.build_adapter(conjugate_model, (3, DATA), {}, Labels({}, {}))
    position, _ = adapter.unconstrain(
        {"top": 8.0, "below": 6.0}, adapter.default_position, *adapter.args
    )
    np.testing.assert_allclose([position["top"], position["below"]], np.log([8, 3]), rtol=1e-5)
    assert compute_max_z_score(run_sampler(init={"top": 500.0}).draws) < MAX_Z_SCORE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": {"top": 2.0, "below": 3.0}}, r"init\['below'\] is not strictly inside"),
        ({"init": {"tip": 2.0}}, r"names \['tip'\]"),
        ({"init": {"effect": np.zeros(2)}}, r"shape \(2,\).*shape \(3,\)"),
        ({"particles": {"top": np.ones(256)}}, r"lacks \['below', 'effect'\]"),
        ({"constraints": {"top": dist.constraints.positive}}, "own constraints"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_sampler(**options)


def discrete_model():
    numpyro.sample("x", dist.Normal(numpyro.sample("switch", dist.Bernoulli(0.5))))


def subsampled_model():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (discrete_model, r"\['switch'\] are discrete"),
        (subsampled_model, "'rows' subsamples"),
        (lambda: numpyro.sample("x", dist.Delta(1.0)), "'x' has no density"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no latent"),
    ],
)
def test_unsupported_model_raises_with_site_name(model, message):
    with pytest.raises(ValueError, match=message):
        rhmc.sample_numpyro(KEY, model)


@pytest.mark.slow
def test_model_with_concrete_data_scan_and_params():
    from numpyro.contrib.control_flow import scan

    def random_walk_model(labels):
        def step(previous, _):
            return numpyro.sample("x", dist.Normal(previous, numpyro.param("step", 2.0))), None

        scan(step, 0.0, None, length=len(np.unique(labels)))
        numpyro.deterministic("constant", jnp.ones(2))

    result = rhmc.sample_numpyro(KEY, random_walk_model, np.array([5, 7, 5, 9]), **OPTIONS)
    assert compute_moment_z_score(result.draws["x"], 0, np.array([4, 8, 12])) < MAX_Z_SCORE
    np.testing.assert_array_equal(result.mean["constant"], 1)


@pytest.mark.slow
def test_many_data_sets_under_jit_and_vmap():
    datasets = np.stack([DATA, -2 * DATA])
    results = jax.jit(jax.vmap(lambda key, y: run_sampler(y, key=key)))(
        jax.random.split(KEY), datasets
    )
    for index, y in enumerate(datasets):
        assert compute_max_z_score({k: v[index] for k, v in results.draws.items()}, y) < MAX_Z_SCORE


def hierarchical_model(group, y, counts, num_groups):
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    noise = numpyro.sample("noise", dist.Uniform(0.2, 3))
    with numpyro.plate("group", num_groups):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
    numpyro.deterministic("ratio", spread / (spread + noise))
    numpyro.sample("y", dist.Normal(effect[group], noise), obs=y)
    mix = numpyro.sample("mix", dist.Dirichlet(jnp.ones(3) + spread))
    numpyro.sample("counts", dist.Multinomial(15, mix), obs=counts)


@pytest.mark.slow
def test_a_hierarchical_model_agrees_with_nuts():
    nuts = numpyro.infer.NUTS(hierarchical_model, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(nuts, num_warmup=1000, num_samples=10_000, progress_bar=False)
    mcmc.run(KEY, GROUP, Y, COUNTS, 4)
    result = rhmc.sample_numpyro(KEY, hierarchical_model, GROUP, Y, COUNTS, 4, **OPTIONS)
    assert set(result.draws) == set(mcmc.get_samples())
    assert max(compute_chain_z_scores(result.draws, mcmc.get_samples()).values()) < MAX_Z_SCORE
    shifted = rhmc.sample_numpyro(KEY, hierarchical_model, GROUP, Y + 0.05, COUNTS, 4, **OPTIONS)
    assert compute_chain_z_scores(shifted.draws, mcmc.get_samples())["effect"] > MAX_Z_SCORE
