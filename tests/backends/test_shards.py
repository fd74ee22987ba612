"""CPU shards do not change the results, and each program that holds the density compiles once."""

import dataclasses
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    build_normal_args,
    build_random_frame,
    draw_uniform_starts,
    normal_logdensity,
)
from threadpoolctl import threadpool_info, threadpool_limits

import rhmc_jax as rhmc
from rhmc_jax.backends.cpu import shards
from rhmc_jax.backends.cpu.executor import choose_executor
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.kernels.synchronous import EnsembleState, KernelParameters, TransitionRequest
from rhmc_jax.kernels.transition import METROPOLIS

LAYOUT = Layout.infer(np.zeros(4, "f"))
FRAME = AdaptedFrame(build_random_frame("dense", 4, 0), None, np.False_)


def build_executor(logdensity, num_particles, *args):
    density = Density.trace(logdensity, LAYOUT, args)
    return choose_executor(density, ParticleSharding(), num_particles, ())


def compute_expensive_logdensity(x):
    return -jnp.sum(jnp.cosh(x[0] * np.linspace(0, 1, 10_000, dtype="f")))


@pytest.mark.parametrize(("num_particles", "shard_count"), [(64, 1), (64, 2), (67, 3)])
def test_sharded_transitions_match_unsharded_transitions(num_particles, shard_count):
    sharded = dataclasses.replace(
        build_executor(normal_logdensity, num_particles, *build_normal_args()),
        shard_count=shard_count,
    )
    unsharded = Executor(sharded.density, sharded.sharding, num_particles, is_traced=False)
    start = FRAME.build_point(
        jax.device_get(unsharded.evaluate(draw_uniform_starts(4, num_particles).T))
    )
    parameters = KernelParameters(
        step_size=np.float32(0.3),
        step_size_multiplier=np.linspace(0.5, 1, num_particles, dtype="f"),
        num_steps=np.int32(2),
        jitter_exponent=np.float32(3),
        force_accept_threshold=np.float32(METROPOLIS),
    )
    ensemble = EnsembleState(start, jax.random.key_data(KEY), np.uint32(5))
    request = TransitionRequest(FRAME, ensemble, parameters, np.int32(3), np.int32(2))
    results = [each.run_transitions(request, record=True) for each in (sharded, unsharded)]
    assert [result.ensemble.iteration for result in results] == [11, 11]
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_sample_and_resume_compile_only_the_programs_that_hold_the_density(compilations):
    def compute_logdensity(x):
        return 12345 - jnp.sum(x**2) / 2  # a program that no other test has compiled

    result = rhmc.sample(KEY, compute_logdensity, particles=draw_uniform_starts(4))
    rhmc.resume(compute_logdensity, result.state, num_draws=7)
    assert [each["fun_name"] for each in compilations] == [
        "jit(_evaluate)",
        "jit(_run_transitions)",
        "jit(map_particles)",  # the float64 reference
    ]


def test_shard_count_depends_on_the_cost_and_the_core_count(monkeypatch):
    def compute_with_side_effect(x):
        jax.debug.print("side effect")
        return compute_expensive_logdensity(x)

    monkeypatch.setattr(shards, "_CORE_COUNT", 8)
    assert build_executor(normal_logdensity, 512, *build_normal_args()).shard_count == 1
    assert build_executor(compute_expensive_logdensity, 512).shard_count == 8
    assert build_executor(compute_expensive_logdensity, 32).shard_count == 2
    assert build_executor(compute_with_side_effect, 512).shard_count == 1


def test_python_callback_is_never_called_concurrently():
    lock, overlaps = threading.Lock(), []

    def record_overlap(_):
        overlaps.append(not lock.acquire(blocking=False))
        if not overlaps[-1]:
            time.sleep(1e-4)
            lock.release()
        return np.float32(0)

    def compute_logdensity(x):
        constant = jax.lax.stop_gradient(x[0])
        value = jax.pure_callback(record_overlap, constant, constant, vmap_method="sequential")
        return value + compute_expensive_logdensity(x)

    executor = build_executor(compute_logdensity, 64)
    assert executor.shard_count == 1
    executor.evaluate(draw_uniform_starts(4, 64).T)
    assert len(overlaps) == 64 and not any(overlaps)


def test_overlapping_runs_restore_the_blas_thread_count(monkeypatch):
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    monkeypatch.setattr(shards, "_CORE_COUNT", 2)
    shards._get_blas_controller.cache_clear()  # other tests may have loaded more libraries
    with threadpool_limits(2, "blas"):
        expected = get_thread_counts()
        first, second = shards.limit_blas_threads(2), shards.limit_blas_threads(2)
        first.__enter__()
        second.__enter__()
        assert get_thread_counts() <= {1}
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        assert get_thread_counts() == expected
