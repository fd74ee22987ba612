"""`to_arviz` and `plot` only read a result, so the tests replace fields of one cached run."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interop_support import KEY

import rhmc_jax as rhmc
from rhmc_jax.core.density import Labels

az = pytest.importorskip("arviz")
plt = pytest.importorskip("matplotlib.pyplot")


class Layer(NamedTuple):
    weight: np.ndarray
    activation: object


def logdensity(position):
    return -0.5 * (jnp.sum((position["b"] - 3) ** 2) + (position["a"] / 0.5) ** 2)


@functools.cache
def get_cached_result(**options):
    init = {"a": 0.0, "b": np.zeros(2)}
    return rhmc.sample(KEY, logdensity, init, num_particles=256, nonlinear=False, **options)


def replace_draws(draws):
    return dataclasses.replace(get_cached_result(), draws=draws)


def get_titles(figure):
    figure.canvas.draw()
    return [axes.get_title() for axes in figure.axes]


@pytest.fixture(autouse=True)
def use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_particles_map_to_arviz_chains():
    result = get_cached_result()
    tree = result.to_arviz()
    assert dict(tree.posterior.sizes) == {"chain": 256, "draw": 100, "b_dim_0": 2}
    assert tree.posterior.attrs["converged"] == 1
    exact = jax.vmap(jax.vmap(logdensity))(result.draws)
    np.testing.assert_allclose(tree.sample_stats["lp"], exact, atol=1e-4)
    assert tree.sample_stats["diverging"].dtype == bool
    assert 0.5 < tree.sample_stats["acceptance_rate"].mean() <= 1
    table, summary = az.summary(tree, round_to="none"), result.summary()
    assert list(table.index) == summary.names
    np.testing.assert_allclose(table["mean"], summary.columns["mean"], atol=1e-4)
    np.testing.assert_allclose(table["sd"], summary.columns["sd"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dataset.to_array is deprecated")  # within plot_forest
@pytest.mark.filterwarnings("ignore:At least one parameter has an ESS")  # of four particles alone
@pytest.mark.parametrize("plot", ["plot_dist", "plot_trace", "plot_forest", "plot_pair"])
def test_standard_arviz_plots_render(plot):
    getattr(az, plot)(get_cached_result().to_arviz().sel(chain=slice(3)), backend="matplotlib")
    assert any(axes.has_data() for axes in plt.gcf().axes)


def test_pytree_paths_map_to_valid_unique_names():
    a = get_cached_result().draws["a"]
    assert list(replace_draws(a).to_arviz().posterior) == ["x"]
    draws = {"net": [Layer(a.astype(jnp.bfloat16), jnp.tanh)], "s/t": a, "s.t": a > 0, "draw": a}
    posterior = replace_draws(draws).to_arviz().posterior
    assert set(posterior) == {"net.0.weight", "s.t", "s.t_", "draw_"}
    assert posterior["net.0.weight"].dtype == np.float32
    assert get_titles(replace_draws(draws).plot())[:4] == sorted(posterior)


def test_labels_apply_only_to_matching_shapes():
    labels = Labels({"b": ["my/side"], "absent": ["side"]}, {"my/side": ["left", "right"]})
    result = dataclasses.replace(get_cached_result(), labels=labels)
    right = result.to_arviz().posterior["b"].sel({"my.side": "right"})
    np.testing.assert_array_equal(right, result.draws["b"][..., 1])
    with_keep_function = dataclasses.replace(result, draws={"b": result.draws["a"]})
    assert with_keep_function.to_arviz().posterior["b"].dims == ("chain", "draw")


def test_the_figure_shows_the_marginals_and_warm_up():
    result = get_cached_result()
    figure = result.plot()
    assert get_titles(figure)[:3] == ["a", "b[0]", "b[1]"]
    assert np.mean(figure.axes[1].get_xlim()) == pytest.approx(3, abs=0.5)
    gradients = figure.axes[-1].lines[0].get_xdata()
    assert np.all(np.diff(gradients) > 0) and gradients[-1] <= result.warmup_gradients
    assert not figure.get_suptitle()
    assert "NOT CONVERGED" in dataclasses.replace(result, converged=np.False_).plot().get_suptitle()


def test_result_without_draws_supports_plot_but_not_to_arviz():
    result = get_cached_result(keep="moments")
    ends = result.plot().axes[0].collections[0].get_segments()[0][:, 1]
    np.testing.assert_allclose(
        ends, result.mean["a"] + 2 * result.sd["a"] * np.array([-1, 1]), 1e-5
    )
    with pytest.raises(ValueError, match='keep="draws"'):
        result.to_arviz()


def test_plot_selects_lowest_ess_entries_of_each_variable():
    draws = {"many": np.ones((4, 5, 40, 50)), "scale": np.full((4, 5), np.nan)}
    ess = {"many": np.full((40, 50), 100.0), "scale": np.float32(500)}
    ess["many"][31, 7] = 1
    titles = get_titles(dataclasses.replace(get_cached_result(), draws=draws, ess=ess).plot())
    assert len(titles) == 12 + 4 and {"many[31, 7]", "scale"} <= set(titles)


def test_plot_of_resumed_run_omits_warmup():
    assert get_titles(rhmc.resume(logdensity, get_cached_result().state).plot()) == [
        "a",
        "b[0]",
        "b[1]",
    ]


@pytest.mark.parametrize("method", [rhmc.Result.plot, rhmc.Result.to_arviz])
def test_batched_result_raises(method):
    with pytest.raises(ValueError, match="result is a batch"):
        method(dataclasses.replace(get_cached_result(), converged=np.ones(2, bool)))
