"""Buffers for draws: on the device if they fit there, else on the host."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.backends import memory, platform
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import trace_model
from rhmc_jax.core.tracing import TracedFunction
from rhmc_jax.core.trees import Layout, PackedTree, PyTree, Value, pack
from rhmc_jax.kernels.synchronous import DrawBlock

_ALIGNMENT = 64  # bytes, as in XLA's own buffers


class Stats(NamedTuple):
    """For each particle and draw. With thinning, over the trajectories since the last draw."""

    logdensity: Array
    acceptance: Array
    diverged: Array


class DrawBuffers(NamedTuple):
    """Leaves of shape (particles, draws, ...)."""

    draws: PackedTree
    stats: Stats


@dataclasses.dataclass(frozen=True)
class DrawWriter:
    """Stores `keep` of each reported position, within the free memory."""

    executor: Executor
    keep: TracedFunction | None  # of the flattened position; None keeps the position
    shapes: DrawBuffers  # of one draw
    bytes_per_draw: int
    max_device_draws: int
    max_draws: int

    @classmethod
    def build(cls, executor: Executor, keep: Callable[[PyTree], PyTree] | None) -> "DrawWriter":
        layout, sharding, function = executor.density.reported_layout, executor.sharding, None
        if keep is not None:
            function, _ = trace_model(lambda layout, x: pack(keep(layout.unflatten(x))), layout, ())
        count, stats_dtype = executor.num_particles, executor.density.layout.dtype
        position: Any = jax.ShapeDtypeStruct((1, layout.size, count), layout.dtype)
        block = DrawBlock(position, position.update(shape=(1, 3, count), dtype=stats_dtype))
        shapes = jax.eval_shape(_convert_block, layout, function, block)
        size = sum(shape.size * shape.dtype.itemsize for shape in jax.tree.leaves(shapes))
        on_device, on_host = (budget // size for budget in memory.get_draw_budgets(sharding))
        function = sharding.transfer(function)
        return cls(executor, function, shapes, size, on_device, max(on_device, on_host))

    def check_fits(self, num_draws: int) -> None:
        if num_draws > self.max_draws:
            raise MemoryError(
                f"{num_draws:,} draws for each particle need "
                f"{num_draws * self.bytes_per_draw / 1e9:,.1f} GB; {self.max_draws:,} would fit. "
                'Use keep="moments", keep a function of the position, or lower num_draws and '
                "raise thin."
            )

    def resize(self, buffers: DrawBuffers | None, num_draws: int) -> DrawBuffers:
        leaves, treedef = jax.tree.flatten(self.shapes)
        shapes = tuple(s.update(shape=(len(s), num_draws, *s.shape[2:])) for s in leaves)
        old = [None] * len(shapes) if buffers is None else jax.tree.leaves(buffers)
        # NumPy stores positions with nothing compiled; a function of them is compiled anyway.
        is_too_large = not self.executor.is_traced and num_draws > self.max_device_draws
        if is_too_large or (self.executor.uses_host_memory and self.keep is None):
            return jax.tree.unflatten(treedef, map(_resize_on_host, old, shapes))
        return jax.tree.unflatten(treedef, _resize_on_device(old, shapes, self.executor.sharding))

    def write(self, buffers: DrawBuffers, block: DrawBlock, start: Value) -> DrawBuffers:
        layout = self.executor.density.reported_layout
        if not isinstance(buffers.stats.logdensity, np.ndarray):
            return _write_on_device(buffers, layout, self.keep, block, start)
        convert = _convert_block if self.keep is None else _convert_on_device
        new = jax.device_get(convert(layout, self.keep, block))
        for buffer, values in zip(jax.tree.leaves(buffers), jax.tree.leaves(new), strict=True):
            target = buffer[:, int(start) :][:, : values.shape[1]]
            target[...] = values[:, : target.shape[1]]
        return buffers

    def move_to_device(self, buffers: DrawBuffers) -> DrawBuffers:
        """Return the finished draws, on the device if they fit there."""
        values = buffers.stats.logdensity
        should_move = isinstance(values, np.ndarray) and values.shape[1] <= self.max_device_draws
        return jax.device_put(buffers) if should_move else buffers


def _convert_block(layout: Layout, keep: TracedFunction | None, block: DrawBlock) -> DrawBuffers:
    vectors = block.position.transpose(2, 0, 1)
    draws = pack(layout.unflatten(vectors)) if keep is None else jax.vmap(jax.vmap(keep))(vectors)
    logdensity, acceptance, divergences = block.stats.transpose(1, 2, 0)
    return DrawBuffers(draws, Stats(logdensity, acceptance, divergences > 0))


_convert_on_device = platform.jit(_convert_block)


def _resize_on_host(old: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
    """The result is aligned, so that a CPU device adopts it without a copy."""
    size = shape.size * shape.dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    buffer = raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(shape.dtype).reshape(shape.shape)
    if old is not None:
        buffer[:, : old.shape[1]] = np.asarray(old)[:, : buffer.shape[1]]
    return buffer


@functools.partial(jax.jit, static_argnames="shapes")
def _resize_on_device(
    old: list[Any], shapes: tuple[Any, ...], sharding: ParticleSharding
) -> list[Array]:
    def resize(previous: Array | None, shape: Any) -> Array:
        if previous is None:
            return jnp.zeros(shape.shape, shape.dtype)
        padding = [(0, num_new, 0) for num_new in np.subtract(shape.shape, previous.shape)]
        return jax.lax.pad(previous, np.zeros((), shape.dtype), padding)

    return sharding.split([*map(resize, old, shapes)], axis=0)


@functools.partial(platform.jit, donate_argnames="buffers")
def _write_on_device(
    buffers: DrawBuffers,
    layout: Layout,
    keep: TracedFunction | None,
    block: DrawBlock,
    start: Array,
) -> DrawBuffers:
    indices = start + jnp.arange(len(block.position), dtype=start.dtype)
    return jax.tree.map(
        lambda buffer, values: buffer.at[:, indices].set(values, mode="drop", unique_indices=True),
        buffers,
        _convert_block(layout, keep, block),
    )
