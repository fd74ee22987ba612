"""The interface of `sample` and `resume`."""

import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    build_normal_args,
    draw_uniform_starts,
    flatten_leaves,
    normal_logdensity,
)

import rhmc_jax as rhmc
from rhmc_jax.backends import memory, platform
from rhmc_jax.io.progress import ProgressMonitor


def sample_normal(**options):
    return rhmc.sample(
        KEY, normal_logdensity, np.zeros(4), **{"args": build_normal_args(), **options}
    )


def pytree_logdensity(position):
    return -0.5 * sum(jnp.sum((leaf - 3) ** 2) for leaf in jax.tree.leaves(position))


def test_any_pytree_and_a_legacy_key():
    init = {"x": 1, "nested": {"float": 0.5, "list": [np.ones((2, 1), int)]}}
    result = rhmc.sample(jax.random.PRNGKey(1), pytree_logdensity, init)
    assert_matches_moments(result, 3, 1)
    assert result.draws["nested"]["list"][0].shape == (512, 100, 2, 1)
    assert result.rhat["nested"]["list"][0].shape == (2, 1)
    assert result.summary().names[1:] == ["nested.list.0[0, 0]", "nested.list.0[1, 0]", "x"]
    assert "nested.float" in repr(result) and "<td>x</td>" in result._repr_html_()


def test_one_dimension():
    assert_matches_moments(rhmc.sample(KEY, pytree_logdensity, 1), 3, 1)


def test_leaves_keep_their_types():
    with jax.enable_x64():
        result = rhmc.sample(KEY, pytree_logdensity, {"a": np.float32(0), "b": np.float64(0)})
        assert_matches_moments(result, 3, 1)
    for tree in (result.draws, result.mean, result.sd):
        assert (tree["a"].dtype, tree["b"].dtype) == (np.float32, np.float64)


def test_estimates_describe_the_draws():
    result = sample_normal(args=build_normal_args(1e4, 2), num_draws=45, thin=2)
    draws = flatten_leaves(result.draws, 2)
    np.testing.assert_allclose(result.mean, draws.mean((0, 1)), atol=1e-3)
    np.testing.assert_allclose(result.sd, draws.std((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(result.mcse, draws.mean(1).std(0, ddof=1) / 512**0.5, rtol=1e-3)
    np.testing.assert_allclose(result.stats.logdensity, -np.sum((draws - 1e4) ** 2, 2) / 8, 1e-4)
    assert result.sampling_gradients == 1 + 45 * 2 * result.state.parameters.num_steps


def test_gradient_counts_equal_the_number_of_evaluations():
    calls = []

    def counting_logdensity(x):
        jax.debug.callback(lambda: calls.append(None))  # unbatched: once for all the particles
        return -jnp.sum(jnp.cosh(x))

    result = rhmc.sample(KEY, counting_logdensity, np.zeros(4), nonlinear=False, num_draws=5)
    jax.effects_barrier()
    assert len(calls) == result.warmup_gradients + result.sampling_gradients


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"logdensity": lambda x: x}, ValueError, "must return a scalar"),
        ({"logdensity": 3}, TypeError, "must be a function"),
        ({"init": {}}, ValueError, "empty"),
        ({"init": {"a": np.array([0, np.nan])}}, ValueError, r"init\['a'\] holds NaN"),
        ({"init": None}, ValueError, "either init"),
        ({"particles": draw_uniform_starts(5)}, ValueError, "either init"),
        (
            {"init": None, "particles": draw_uniform_starts(5), "num_particles": 64},
            ValueError,
            "holds 512",
        ),
        ({"key": 0}, TypeError, "random key"),
        ({"args": np.zeros(3)}, TypeError, "tuple"),
        ({"logdensity": lambda x: None}, ValueError, "returned None"),
        ({"keep": "all"}, ValueError, "keep must be"),
        ({"mesh": "all"}, TypeError, "mesh must be"),
        *[({"num_particles": n}, ValueError, "at least 16") for n in (1, 2, 7)],
        *[({name: 0}, ValueError, name) for name in ("num_particles", "num_draws", "thin")],
        *[({name: -1}, ValueError, name) for name in ("num_warmup", "num_draws", "target_ess")],
        ({"num_draws": 10**9}, MemoryError, r'need 14,848.0 GB.*keep="moments".*thin'),
        ({"num_particles": 2 * 10**9}, MemoryError, "fewer particles"),
    ],
)
def test_invalid_input_raises_before_compiling(options, error, match, compilations):
    with pytest.raises(error, match=match):
        rhmc.sample(**{"key": KEY, "logdensity": pytree_logdensity, "init": np.zeros(5), **options})
    assert compilations == []


@pytest.mark.parametrize("num_draws", [1, 3, 8])
def test_short_runs_pass_the_convergence_check(num_draws):
    for seed in range(5):
        options = {
            "particles": draw_uniform_starts(4, 2048, seed),
            "args": build_normal_args(),
            "num_draws": num_draws,
        }
        result = rhmc.sample(jax.random.key(seed), normal_logdensity, **options)
        assert_matches_moments(result, 0, 1)
        assert np.all(result.rhat < 1.01) and np.all(result.ess > 0.6 * 2048 * num_draws)


def test_new_data_compiles_nothing_and_leaks_nothing(compilations):
    jax.clear_caches()
    for index in range(50):
        result = rhmc.sample(
            KEY, normal_logdensity, np.zeros(4), args=build_normal_args(index, 1 + index)
        )
        assert_matches_moments(result, index, 1 + index)
        if index == 0:
            compilation_count = len(compilations)
        if index == 1:  # JAX releases the arrays that it shares with NumPy one call late
            live_array_count = len(jax.live_arrays())
    assert len(compilations) == compilation_count > 0
    assert len(jax.live_arrays()) <= live_array_count


def test_rebound_closure_data_is_used_and_bool_args_are_static():
    def closure_logdensity(x, flip):
        return normal_logdensity(x, -center if flip else center, 1)

    with jax.numpy_dtype_promotion("strict"):
        center = np.float32([1, 2, 3, 4])
        first = rhmc.sample(KEY, closure_logdensity, np.zeros(4), args=(True,))
        assert_matches_moments(first, -center, 1)
        center = 10 * center
        assert_matches_moments(
            rhmc.resume(closure_logdensity, first.state, args=(True,)), -center, 1
        )


def test_target_ess_beyond_the_memory_budget_keeps_the_draws_that_fit(monkeypatch):
    for name in ("get_free_host_bytes", "get_free_device_bytes"):
        monkeypatch.setattr(memory, name, lambda *_: 4 * 10**6)
    with pytest.raises(rhmc.SamplingError, match="target_ess") as caught:
        sample_normal(target_ess=1e5)
    assert_matches_moments(
        rhmc.resume(normal_logdensity, caught.value.result.state, args=build_normal_args()), 0, 1
    )
    assert 100 < caught.value.result.draws.shape[1] < 200


def test_resuming_continues_the_same_chain():
    full_run, first = sample_normal(num_draws=150), sample_normal(num_draws=5)
    rest = rhmc.resume(normal_logdensity, first.state, args=build_normal_args(), num_draws=145)
    np.testing.assert_array_equal(full_run.draws, np.concatenate([first.draws, rest.draws], axis=1))
    assert rest.warmup_gradients == 1


@pytest.mark.parametrize(("mean", "sd"), [(50, 0.1), (0.02, 1)])
def test_resume_repeats_warmup_for_new_data(mean, sd):
    result = rhmc.resume(normal_logdensity, sample_normal().state, args=build_normal_args(mean, sd))
    assert_matches_moments(result, mean, sd)
    assert result.warmup_gradients > 1


def test_leaves_that_are_not_numbers_pass_through():
    def logdensity(position):
        return -jnp.sum(position["act"](position["x"]))

    rest = {"act": jnp.square, "name": "layer"}
    for start in (
        {"init": {"x": np.zeros(4), **rest}},
        {"particles": {"x": draw_uniform_starts(4), **rest}},
    ):
        result = rhmc.sample(KEY, logdensity, **start)
        assert result.converged and result.draws["act"] is jnp.square
        assert result.draws["x"].shape == (512, 100, 4)


def test_thinning_and_keeping_select_from_the_same_chain():
    full_run = sample_normal()
    np.testing.assert_array_equal(
        sample_normal(num_draws=50, thin=2).draws, full_run.draws[:, 1::2]
    )
    kept = sample_normal(keep=lambda x: {"positive": x[0] > 0})
    np.testing.assert_array_equal(kept.draws["positive"], full_run.draws[..., 0] > 0)
    moments = sample_normal(keep="moments")
    assert moments.draws is None
    np.testing.assert_array_equal(moments.mean, full_run.mean)


def test_draws_move_to_the_host_when_the_device_is_full(monkeypatch):
    on_device = sample_normal(num_draws=300)
    monkeypatch.setattr(memory, "get_free_device_bytes", lambda devices: 10**6)
    on_host = sample_normal(num_draws=300)
    assert isinstance(on_host.draws, np.ndarray) and isinstance(on_device.draws, jax.Array)
    np.testing.assert_array_equal(on_host.draws, on_device.draws)
    extended = sample_normal(target_ess=1e5)
    np.testing.assert_array_equal(extended.draws[:, :200], on_device.draws[:, :200])


@pytest.mark.parametrize("options", [{"thin": 2}, {"target_ess": 1e5}])
@pytest.mark.slow
def test_gpu_compiler_options_and_device_storage_give_the_same_draws(monkeypatch, options):
    options = options | {"num_particles": 512}
    expected = sample_normal(**options)
    monkeypatch.setattr(platform, "is_cpu", lambda: False)
    monkeypatch.setattr(platform, "is_cuda", lambda: True)
    np.testing.assert_allclose(sample_normal(**options).draws, expected.draws, atol=1e-4)


@pytest.mark.parametrize("keep", ["draws", "moments"])
def test_target_ess(keep):
    result = sample_normal(target_ess=2e5, keep=keep)
    assert 2e5 <= result.ess.min() < 3e5
    if keep == "draws":
        assert_matches_moments(result, 0, 1)
        np.testing.assert_array_equal(result.draws[:, :100], sample_normal().draws)


def test_progress_changes_no_draw(capsys):
    without_progress = sample_normal()
    assert capsys.readouterr().err == ""
    np.testing.assert_array_equal(sample_normal(progress=True).draws, without_progress.draws)
    stderr = capsys.readouterr().err
    assert "warm-up" in stderr and "100/100" in stderr


@pytest.fixture(autouse=True)
def restore_sigint_handler():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_at(monkeypatch, stage, min_count):
    def send_sigint(self, current, completed_count, total):
        if current == stage and completed_count >= min_count and not self.is_interrupted:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(ProgressMonitor, "show_progress", send_sigint)


def test_sigint_returns_the_completed_draws(monkeypatch):
    full_run = sample_normal(num_draws=200)
    interrupt_at(monkeypatch, "sampling", 50)
    with pytest.warns(RuntimeWarning, match="Interrupted"):
        partial = sample_normal(num_draws=200)
    monkeypatch.undo()
    completed_count = partial.draws.shape[1]
    assert 50 <= completed_count < 200 and not partial.converged
    rest = rhmc.resume(
        normal_logdensity, partial.state, args=build_normal_args(), num_draws=200 - completed_count
    )
    np.testing.assert_array_equal(
        full_run.draws, np.concatenate([partial.draws, rest.draws], axis=1)
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("target_ess", [None, 1e4])
def test_sigint_in_warmup_leaves_a_resumable_state(monkeypatch, target_ess):
    interrupt_at(monkeypatch, "warm-up", 1)
    with pytest.warns(RuntimeWarning, match="Interrupted"):
        partial = sample_normal(target_ess=target_ess)
    monkeypatch.undo()
    assert not np.any(partial.ess > 0) and not partial.converged
    assert_matches_moments(
        rhmc.resume(normal_logdensity, partial.state, args=build_normal_args()), 0, 1
    )


def test_importing_does_no_jax_work_and_changes_no_setting():
    script = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ)
import rhmc_jax
assert before == (dict(jax.config.values), dict(os.environ))
assert not xla_bridge.backends_are_initialized()
assert not {"numpyro", "pymc", "arviz", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
