"""Run one compiled program on shards of the particles, each on its own thread.

XLA parallelizes only large single operations on a CPU, which leaves all cores but one idle on most
densities. Particles never interact during transitions, so shards need no synchronization.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from rhmc_jax.backends.batching import VECTOR_WIDTH, trace_batch
from rhmc_jax.core.density import Density, trace_jaxpr
from rhmc_jax.core.jaxprs import count_operations, iterate_equations
from rhmc_jax.core.tracing import call_compiled

T = TypeVar("T")

_CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# Costs are in operations on one element. Timing them would make a key's draws irreproducible.
_CALL_COST, _STEP_COST_PER_COORDINATE = 2**18, 100
_MIN_SHARD_SIZE = 16
_MAX_TOTAL_TILE_SIZE = 2**25  # elements in the largest temporaries of all the shards together
_LARGE_TILE_SIZE = 2**19

_blas_lock = threading.Lock()
_thread_pool = ThreadPoolExecutor(_CORE_COUNT, thread_name_prefix="rhmc_jax")  # starts lazily


def plan_shards(density: Density, num_particles: int) -> tuple[int, bool]:
    """Return the number of shards that repay their calls, and whether their tiles are large."""
    layout, function = density.layout, density.value_and_gradient
    jaxprs = [trace_jaxpr(each, layout) for each in (function, density.postprocess_fn) if each]
    names = [e.primitive.name for jaxpr in jaxprs for e in iterate_equations(jaxpr)]
    # Python code need not be thread-safe, and before JAX 0.12 concurrent callbacks deadlock.
    if any(jaxpr.effects for jaxpr in jaxprs) or any("callback" in name for name in names):
        return 1, False
    cost = (count_operations(jaxprs[0]) + _STEP_COST_PER_COORDINATE * layout.size) * num_particles
    count = min(math.isqrt(cost // _CALL_COST), num_particles // _MIN_SHARD_SIZE, _CORE_COUNT)
    if count < 2:
        return 1, False
    # Each shard has its own temporaries, so memory would grow with the number of cores.
    size = trace_batch(functools.partial(call_compiled, function), layout.size, layout.dtype)[2]
    tile_size = VECTOR_WIDTH * size
    return min(count, max(_MAX_TOTAL_TILE_SIZE // tile_size, 2)), tile_size >= _LARGE_TILE_SIZE


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads(shard_count: int) -> Iterator[None]:
    """Keep NumPy's BLAS off the shards' cores, where its idle threads would keep spinning."""
    with contextlib.ExitStack() as cleanup:
        # The limit is process-wide, so of two overlapping runs only the first may set it.
        if shard_count > 1 and _blas_lock.acquire(blocking=False):
            cleanup.callback(_blas_lock.release)
            current = (library["num_threads"] for library in _get_blas_controller().info())
            thread_count = min([max(_CORE_COUNT - shard_count, 1), *current])
            cleanup.enter_context(_get_blas_controller().limit(limits=thread_count))
        yield


def map_shards(function: Callable[[Any, np.uint32], T], particles: Any, shard_count: int) -> T:
    """`function(shard, first_particle)` for all shards concurrently, joined as NumPy arrays.

    Every leaf of the input and of the output has the particles on its last axis.
    """
    leaves, treedef = jax.tree.flatten(particles)
    leaves, count = [np.asarray(leaf) for leaf in leaves], leaves[0].shape[-1]
    size = -(-count // shard_count)
    # One program serves only shards of one size, so the last may overlap the one before.
    offsets = [*range(0, count - size, size), count - size]
    x64, promotion = jax.enable_x64.value, jax.numpy_dtype_promotion.value

    def run_shard(offset: int) -> T:
        shard = [np.ascontiguousarray(leaf[..., offset : offset + size]) for leaf in leaves]
        # These settings are thread-local, and part of the key of a compilation.
        with jax.enable_x64(x64), jax.numpy_dtype_promotion(promotion):
            result = function(jax.tree.unflatten(treedef, shard), np.uint32(offset))
        return jax.tree.map(np.asarray, result)

    # XLA runs the calls of one thread in turn, and those of different threads concurrently.
    futures = [_thread_pool.submit(run_shard, offset) for offset in offsets[1:]]
    results = [run_shard(0), *(future.result() for future in futures)]

    def join_shards(*parts: Any) -> np.ndarray:
        *others, last = parts
        return np.concatenate([*others, last[..., -count % size :]], axis=-1) if others else last

    return jax.tree.map(join_shards, *results)
