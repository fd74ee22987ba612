"""The package's random numbers: Threefry-2x32 (Salmon and others, 2011), as one expression.

Each number is a hash of the key, the iteration, the particle's index and a row, so it does not
depend on how the particles are sharded or scheduled. `jax.random` computes the same hash, but for
a CPU it lowers it to loops that take half a second to compile in every program.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rhmc_jax.core.arrays import optimization_barrier

WordPair = tuple[Array, Array]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


class RandomStream(NamedTuple):
    """Identifies a table of random numbers with one column for each particle."""

    key_data: ArrayLike  # from `jax.random.key_data`
    iteration: ArrayLike  # a scalar, or one for each particle
    first_particle: ArrayLike = 0  # the index of the first column, in a shard


def threefry(key: WordPair, counter: WordPair) -> WordPair:
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = (right << bits | right >> 32 - bits) ^ left
        left, right = left + schedule[block % 3], right + (schedule[(block + 1) % 3] + block)
    return left, right


def draw_uniforms(stream: RandomStream, shape: tuple[int, ...], dtype: np.dtype) -> WordPair:
    """Two independent tables, uniform on (0, 1) and on [−1, 1], in steps of 2⁻³¹."""
    words, iteration, first_particle = (jnp.asarray(value, jnp.uint32) for value in stream)
    # Without the barrier, XLA compiles a kernel for each scalar that it can hoist out of a loop.
    words, iteration = optimization_barrier((words, iteration[None]))
    rows, columns = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    key = threefry((words[0], words[-1]), (iteration, iteration))
    high, low = threefry(key, (rows, columns + first_particle))
    positive, signed = (word.astype(np.int32).astype(dtype) + 0.5 for word in (high >> 1, low))
    return jnp.minimum(positive * 2.0**-31, 1 - np.finfo(dtype).epsneg), signed * 2.0**-31


@functools.partial(jax.jit, static_argnums=(1, 2))  # traced once for all kinds of frame
def draw_transition_noise(
    stream: RandomStream, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Array, Array]:
    """Standard normals of `shape`, by Box and Muller's method, and two rows of uniforms."""
    dim, count = shape
    uniform, signed = draw_uniforms(stream, (dim + 2, count), dtype)
    normal = jnp.sqrt(-2 * jnp.log(uniform)) * jnp.sin(signed * (np.pi / 2))
    # Without the barrier, XLA compiles the hash again for every use.
    table = optimization_barrier(jnp.where(jnp.arange(dim + 2)[:, None] < dim, normal, uniform))
    return table[:dim], table[dim:]
