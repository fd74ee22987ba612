"""The executor for one CPU device outside any transformation.

Adaptation and diagnostics are hundreds of small operations. XLA takes seconds to compile them,
and on a small ensemble NumPy runs them in a millisecond. The density is always compiled.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from rhmc_jax.backends import platform
from rhmc_jax.backends.cpu import shards
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import Density
from rhmc_jax.core.jax_internals import is_transforming
from rhmc_jax.core.trees import Layout, PyTree

T = TypeVar("T")

MAX_NUMPY_SIZE = 2**19  # elements; beyond it, one warm-up in NumPy outlasts a compilation

# YNNPACK's products allocate a copy of an operand on every call. While shards occupy all of XLA's
# threads, the heap then grows by gigabytes within one program. On large tiles it is no faster.
_jit_without_ynnpack = functools.cache(
    functools.partial(jax.jit, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})
)


@dataclasses.dataclass(frozen=True)
class CpuExecutor(Executor):
    """Runs shards of the particles on several threads, and small functions in NumPy."""

    max_block_size: int = MAX_NUMPY_SIZE
    uses_host_memory: bool = True  # a CPU device shares NumPy's arrays at no cost
    shard_count: int = 1
    has_large_tiles: bool = False

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if self.density.layout.size * self.num_particles > MAX_NUMPY_SIZE:
            return super().call(function, *args)
        return call_in_numpy(function, *args)

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        return _jit_without_ynnpack(function) if self.has_large_tiles else super().compile(function)

    def map_shards(self, function: Callable[[Any, np.uint32], T], particles: Any) -> T:
        return shards.map_shards(function, particles, self.shard_count)

    def reserve_cores(self) -> contextlib.AbstractContextManager[None]:
        return shards.limit_blas_threads(self.shard_count)


def choose_executor(
    density: Density, sharding: ParticleSharding, num_particles: int, inputs: PyTree
) -> Executor:
    """Return a `CpuExecutor` if one can serve a call with these `inputs`, else an `Executor`."""
    args = (density, sharding, num_particles, is_transforming())
    if sharding.mesh is not None or is_transforming() or not platform.is_cpu():
        return Executor(*args)
    # NumPy's results would go to the default device, and not to the one that was chosen.
    arrays = (leaf for leaf in jax.tree.leaves((density, inputs)) if isinstance(leaf, jax.Array))
    if any(array.committed and array.devices() != {jax.local_devices()[0]} for array in arrays):
        return Executor(*args)
    shard_count, has_large_tiles = shards.plan_shards(density, num_particles)
    return CpuExecutor(*args, shard_count=shard_count, has_large_tiles=has_large_tiles)


def call_in_numpy(function: Callable[..., T], *args: Any) -> T:
    """Run `function` on NumPy arrays, and return the dtypes that `jax.jit` would."""
    leaves, treedef = jax.tree.flatten(args)
    leaves = [leaf if isinstance(leaf, int | float) else np.asarray(leaf) for leaf in leaves]
    inputs = [*leaves, *(arg for arg in args if isinstance(arg, Layout))]
    is_wide = any(getattr(value, "dtype", None) == np.float64 for value in inputs)
    # NumPy widens mixed arithmetic, which would make later programs compile again.
    dtypes = {np.dtype(int): np.int32, np.dtype(float): np.float64 if is_wide else np.float32}

    def narrow(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(dtypes[array.dtype], copy=False) if array.dtype in dtypes else array

    with np.errstate(all="ignore"):
        return jax.tree.map(narrow, function(*jax.tree.unflatten(treedef, leaves)))
