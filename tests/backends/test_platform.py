"""The compiler options and the executor that each platform gets."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    build_normal_args,
    build_regression_problem,
    normal_logdensity,
    regression_logdensity,
)

import rhmc_jax as rhmc
from rhmc_jax import compiling
from rhmc_jax.api import job
from rhmc_jax.backends import platform
from rhmc_jax.backends.batching import map_particles
from rhmc_jax.backends.cpu.executor import CpuExecutor, choose_executor
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import Density
from rhmc_jax.core.tracing import trace_function
from rhmc_jax.core.trees import Layout


def simulate_cuda(monkeypatch):
    monkeypatch.setattr(platform, "is_cpu", lambda: False)
    monkeypatch.setattr(platform, "is_cuda", lambda: True)


def test_gpu_options_leave_command_buffers_at_their_defaults():
    assert set(compiling.GPU_OPTIONS) == {"xla_gpu_autotune_level", "xla_gpu_enable_triton_gemm"}


@pytest.mark.parametrize(
    ("platform_version", "expected"),
    [
        ("PJRT C API\ncuda 13000", compiling.GPU_OPTIONS),
        ("PJRT C API\nrocm 70000", None),
        ("cpu", compiling.CPU_OPTIONS),
    ],
)
def test_each_platform_gets_its_own_options(monkeypatch, platform_version, expected):
    backend = types.SimpleNamespace(platform_version=platform_version)
    monkeypatch.setattr(platform, "get_backend", lambda: backend)
    monkeypatch.setattr(platform, "is_cpu", lambda: platform_version == "cpu")
    monkeypatch.setattr(jax, "jit", lambda _, compiler_options=None: lambda: compiler_options)
    assert platform.jit(lambda: None)() == expected


def compute_funnel_logdensity(x):
    log_scale = x[0] / 2
    return -0.5 * (x[0] / 3) ** 2 - jnp.sum(
        0.5 * jnp.square(x[1:] * jnp.exp(-log_scale)) + log_scale
    )


def test_a_large_batch_is_evaluated_correctly():
    """With XLA's default options, JAX 0.12.2 gets a plain `vmap` of this wrong by up to 9."""
    x = np.random.default_rng(0).uniform(-2, 2, (10, 4096)).astype("f")
    expected = -0.5 * (x[0] / 3) ** 2 - np.sum(0.5 * x[1:] ** 2 * np.exp(-x[0]) + x[0] / 2, axis=0)
    function, _ = trace_function(compute_funnel_logdensity, x[:, 0])
    for actual in (
        platform.jit(jax.vmap(compute_funnel_logdensity, 1))(x),
        jax.jit(map_particles)(function, x),  # as inside a caller's jit
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("is_cpu", "is_traced", "expected_type"),
    [(True, False, CpuExecutor), (True, True, Executor), (False, False, Executor)],
)
def test_cpu_executor_is_chosen_only_on_a_cpu_outside_jit(
    monkeypatch, is_cpu, is_traced, expected_type
):
    monkeypatch.setattr(platform, "is_cpu", lambda: is_cpu)
    density, executors = (
        Density.trace(normal_logdensity, Layout.infer(np.zeros(4, "f")), build_normal_args()),
        [],
    )

    def record_executor():
        executors.append(choose_executor(density, ParticleSharding(), 64, ()))

    (jax.jit(record_executor).trace if is_traced else record_executor)()
    (executor,) = executors
    assert type(executor) is expected_type and executor.is_traced == is_traced
    assert executor.uses_host_memory == (expected_type is CpuExecutor)


@pytest.mark.parametrize("is_cuda", [True, False])
def test_warmup_passes_the_ensemble_to_numpy_only_on_a_cpu(monkeypatch, is_cuda):
    """The CPU case is the positive control: NumPy states and conversions are detected."""
    num_particles, run_warmup = 128, job.run_warmup
    state_leaves, converted_sizes = [], []

    def spy_on_conversion(convert):
        def record_and_convert(values, *args, **kwargs):
            if state_leaves:  # the first round has finished
                leaves = jax.tree.leaves(values)
                converted_sizes.extend(leaf.size for leaf in leaves if isinstance(leaf, jax.Array))
            return convert(values, *args, **kwargs)

        return record_and_convert

    class WarmupFinished(Exception):
        """Skips the sampling phase."""

    def spy_on_warmup(executor, state, on_round, is_interrupted):
        def record_round(state):
            leaves = jax.tree.leaves(state)
            state_leaves.append([leaf for leaf in leaves if num_particles in np.shape(leaf)])
            on_round(state)

        # On a CPU device, `jax.transfer_guard` does not report conversions to NumPy.
        with monkeypatch.context() as patch:
            for module, name in [(np, "asarray"), (np, "array"), (jax, "device_get")]:
                patch.setattr(module, name, spy_on_conversion(getattr(module, name)))
            assert run_warmup(executor, state, record_round, is_interrupted).schedule.is_converged
        raise WarmupFinished

    if is_cuda:
        simulate_cuda(monkeypatch)
    monkeypatch.setattr(job, "run_warmup", spy_on_warmup)
    # A distinct constant gives each platform its own jit cache entries.
    offset = 2.5 + is_cuda
    with pytest.raises(WarmupFinished):
        rhmc.sample(
            KEY,
            lambda x: normal_logdensity(x, 0, 1) + offset,
            np.zeros(2),
            num_particles=num_particles,
            nonlinear=False,
        )
    assert len(state_leaves) > 2 and all(state_leaves)
    assert all(isinstance(leaf, jax.Array) for each in state_leaves for leaf in each) == is_cuda
    assert (max(converted_sizes, default=0) < num_particles) == is_cuda


@pytest.mark.slow
def test_accelerator_code_path_matches_reference_moments_in_both_precisions(monkeypatch):
    simulate_cuda(monkeypatch)
    args, mean, sd = build_regression_problem(200, 3, 1.0)
    for offset, dtype in [(0.0, np.float32), (1e9, np.float64)]:
        result = rhmc.sample(
            KEY, lambda x, c=offset: regression_logdensity(x, *args) - c, np.zeros(4)
        )
        assert result.draws.shape == (4096, 100, 4) and result.draws.dtype == dtype
        assert_matches_moments(result, mean, sd)
