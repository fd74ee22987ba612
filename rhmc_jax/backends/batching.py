"""Evaluate a function of one particle on an ensemble, in tiles that bound its temporaries.

On a CPU, tiles that fit the cache are several times faster than one batch that does not. On an
accelerator they only keep a large model with many particles from running out of memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.backends import platform
from rhmc_jax.backends.cpu.interpreter import vmap_trailing_axis
from rhmc_jax.core.arrays import optimization_barrier
from rhmc_jax.core.density import Density, Evaluation
from rhmc_jax.core.jaxprs import iterate_equations
from rhmc_jax.core.tracing import TracedFunction, call_compiled

VECTOR_WIDTH = 8  # tile sizes are multiples of it
_CACHE_SIZE, _HOST_SIZE, _DEVICE_SIZE = 2**18, 2**23, 2**28  # elements in one temporary
_MARKER = 10_007  # a batch size that no other axis is likely to have


def evaluate_density(density: Density, positions: Array) -> Evaluation:
    return Evaluation(positions, *map_particles(density.value_and_gradient, positions))


def map_particles(traced: TracedFunction, positions: Array) -> Any:
    """Apply `traced` to each column, with the particles on the last axis of every output."""
    function, sharding = functools.partial(call_compiled, traced), jax.typeof(positions).sharding
    vmapped = jax.vmap(function, 1, -1)
    if sharding.mesh.size > 1 or any(sharding.spec) or sharding.mesh.manual_axes:
        return vmapped(positions)  # tiles would cut across the devices' shards
    dim, count = positions.shape
    jaxpr, shapes, temporary_size = trace_batch(function, dim, positions.dtype)
    is_trailing = platform.is_cpu() and all(
        _prefers_trailing_axis(equation, temporary_size) for equation in iterate_equations(jaxpr)
    )

    def map_tile(tile: Array) -> Any:
        return vmap_trailing_axis(function, tile) if is_trailing else vmapped(tile)

    fitting = (_CACHE_SIZE if platform.is_cpu() else _DEVICE_SIZE) // temporary_size
    # Long vectors of particles gain more than the cache does, while the memory stays modest.
    min_size = max(fitting, min(_HOST_SIZE // temporary_size, 64) * is_trailing, VECTOR_WIDTH)
    if count < 2 * min_size:
        return map_tile(positions)
    size = -(-count // (count // min_size * VECTOR_WIDTH)) * VECTOR_WIDTH

    def write_tile(index: Array, outputs: Any) -> Any:
        # A slice that would overhang the end is moved back, to overlap the one before.
        start = index * size
        tile = optimization_barrier(jax.lax.dynamic_slice_in_dim(positions, start, size, 1))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return jax.tree.map(write, outputs, map_tile(tile))

    zeros = jax.tree.map(lambda s: jnp.zeros((*s.shape[:-1], count), s.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // size), write_tile, zeros)


def trace_batch(function: Callable[[Array], Any], dim: int, dtype: Any) -> tuple[Any, Any, int]:
    """The jaxpr of a batch, its output shapes, and the size of its largest value per particle."""
    batch = jax.ShapeDtypeStruct((_MARKER, dim), dtype)
    closed, shapes = jax.make_jaxpr(jax.vmap(function, 0, -1), return_shape=True)(batch)
    return closed.jaxpr, shapes, max([1, *map(_get_output_size, iterate_equations(closed.jaxpr))])


def _prefers_trailing_axis(equation: Any, temporary_size: int) -> bool:
    types = [value.aval for value in equation.invars]
    if equation.primitive.name in ("dot_general", "conv_general_dilated"):
        # Where particles mostly multiply matrices of their own, a leading batch axis is fastest.
        is_batched_matmul = all(_MARKER in kind.shape and kind.ndim > 2 for kind in types)
        return not is_batched_matmul or _get_output_size(equation) < temporary_size
    # A mutable array cannot be batched one operation at a time.
    return not any(isinstance(kind, jax.ref.AbstractRef) for kind in types)


def _get_output_size(equation: Any) -> int:
    """The number of elements per particle in the largest output."""
    shapes = (getattr(value.aval, "shape", ()) for value in equation.outvars)
    return max([0, *(math.prod(shape) // _MARKER for shape in shapes if _MARKER in shape)])
