"""Single operations, extended to operands that have the particles on one more axis at the end."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rhmc_jax.core.arrays import optimization_barrier

# Most elementwise operations of one operand are missing because `vmap` leaves their axes alone.
_ELEMENTWISE = "add add_any sub mul div rem pow max min clamp select_n eq ne lt le gt ge and or"
_ALONG_LEADING_AXES = "concatenate stack unstack split squeeze rev reduce_max reduce_min"
_MIN_BARRIER_SIZE = 32  # elements for each particle
_MIN_YNN_SIZE = 4096  # elements in all; XLA gives no smaller reduction to YNNPACK


class Operand(NamedTuple):
    array: Any
    is_batched: bool  # whether it has the particles' axis

    def broadcast(self, count: int) -> Array:
        """With the particles' axis."""
        if self.is_batched:
            return self.array
        shape = jnp.shape(self.array)
        return lax.broadcast_in_dim(self.array, (*shape, count), range(len(shape)))


class Operation(NamedTuple):
    """An equation of a jaxpr, with the operands that it is applied to."""

    equation: Any
    operands: list[Operand]
    batch_size: int

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the batched result."""
        return (*self.equation.outvars[0].aval.shape, self.batch_size)

    @property
    def arrays(self) -> list[Any]:
        return [operand.array for operand in self.operands]

    def bind(self, *arrays: Any, **changes: Any) -> list[Array]:
        primitive = self.equation.primitive
        results = primitive.bind(*arrays, **primitive.get_bind_params(self.params | changes))
        return list(results) if primitive.multiple_results else [results]

    def apply_with_vmap(self, *arrays: Any) -> list[Array]:
        """Right for every operation, but it may transpose the operands and the results."""
        axes = [-1 if operand.is_batched else None for operand in self.operands]
        return jax.vmap(self.bind, axes, -1, axis_size=self.batch_size)(*arrays)


def _batch_elementwise(op: Operation) -> list[Array]:
    return op.bind(*(jnp.broadcast_to(v.broadcast(op.batch_size), op.shape) for v in op.operands))


def _batch_along_leading_axes(op: Operation) -> list[Array]:
    return op.bind(*(value.broadcast(op.batch_size) for value in op.operands))


def _batch_broadcast(op: Operation) -> list[Array]:
    axes = (*op.params["broadcast_dimensions"], len(op.shape) - 1)
    return [lax.broadcast_in_dim(op.arrays[0], op.shape, axes)]


def _batch_reshape(op: Operation) -> list[Array] | None:
    return None if op.params["dimensions"] else [lax.reshape(op.arrays[0], op.shape)]


def _batch_transpose(op: Operation) -> list[Array]:
    return [lax.transpose(op.arrays[0], (*op.params["permutation"], len(op.shape) - 1))]


def _batch_slice(op: Operation) -> list[Array]:
    starts, limits, strides = (op.params[k] for k in ("start_indices", "limit_indices", "strides"))
    strides = strides and (*strides, 1)
    return [lax.slice(op.arrays[0], (*starts, 0), (*limits, op.batch_size), strides)]


def _batch_dynamic_slice(op: Operation) -> list[Array] | None:
    if any(start.is_batched for start in op.operands[1:]):
        return None
    return op.bind(op.arrays[0], *_extend_start_indices(op.arrays[1:]), slice_sizes=op.shape)


def _batch_dynamic_update(op: Operation) -> list[Array] | None:
    if any(start.is_batched for start in op.operands[2:]):
        return None
    target, update = (value.broadcast(op.batch_size) for value in op.operands[:2])
    return op.bind(target, update, *_extend_start_indices(op.arrays[2:]))


def _extend_start_indices(starts: list[Array]) -> list[Array]:
    return [*starts, jnp.zeros_like(starts[0]) if starts else jnp.int32(0)]


def _batch_pad(op: Operation) -> list[Array] | None:
    if op.operands[1].is_batched:
        return None
    return op.bind(*op.arrays, padding_config=(*op.params["padding_config"], (0, 0, 0)))


def _batch_sum(op: Operation) -> list[Array]:
    """Unfused sums are faster, and safe inside a caller's `jit`, which lacks `CPU_OPTIONS`."""
    (terms,) = op.arrays
    is_long = math.prod(terms.shape[axis] for axis in op.params["axes"]) >= _MIN_BARRIER_SIZE
    return op.bind(optimization_barrier(terms) if is_long or terms.size >= _MIN_YNN_SIZE else terms)


def _batch_unfused(op: Operation) -> list[Array]:
    """A CPU cannot overlap the long chains of instructions that fusing these would make."""
    (operand,) = op.arrays
    is_long = math.prod(op.shape[:-1]) >= _MIN_BARRIER_SIZE
    return op.bind(optimization_barrier(operand) if is_long else operand)


def _batch_dot_general(op: Operation) -> list[Array] | None:
    """The batched factor goes on the right, since a product's last axis is that factor's."""
    (left, right), (contracted, batch_axes) = op.operands, op.params["dimension_numbers"]
    if left.is_batched and right.is_batched:
        return None
    if right.is_batched:
        return op.bind(*op.arrays)
    numbers, batch_rank = (contracted[::-1], batch_axes[::-1]), len(batch_axes[0])
    (swapped,) = op.bind(right.array, left.array, dimension_numbers=numbers)
    split, last = jnp.ndim(right.array) - len(contracted[1]), swapped.ndim - 1
    permutation = (*range(batch_rank), *range(split, last), *range(batch_rank, split), last)
    return [lax.transpose(swapped, permutation)]


def _batch_gather(op: Operation) -> list[Array] | None:
    if op.operands[1].is_batched:
        return None
    numbers = op.params["dimension_numbers"]
    numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(op.shape) - 1))
    sizes = (*op.params["slice_sizes"], op.batch_size)
    return op.bind(*op.arrays, dimension_numbers=numbers, slice_sizes=sizes)


def _batch_scatter(op: Operation) -> list[Array] | None:
    if op.operands[1].is_batched:
        return None
    target, updates = (value.broadcast(op.batch_size) for value in op.operands[::2])
    numbers = op.params["dimension_numbers"]
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, updates.ndim - 1))
    return op.bind(target, op.arrays[1], updates, dimension_numbers=numbers)


# By the primitive's name. A rule may decline with None.
RULES: dict[str, Callable[[Operation], list[Array] | None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _batch_elementwise),
    **dict.fromkeys(_ALONG_LEADING_AXES.split(), _batch_along_leading_axes),
    "broadcast_in_dim": _batch_broadcast,
    "reshape": _batch_reshape,
    "transpose": _batch_transpose,
    "slice": _batch_slice,
    "dynamic_slice": _batch_dynamic_slice,
    "dynamic_update_slice": _batch_dynamic_update,
    "pad": _batch_pad,
    "reduce_sum": _batch_sum,
    "log1p": _batch_unfused,
    "logistic": _batch_unfused,
    "dot_general": _batch_dot_general,
    "gather": _batch_gather,
    "scatter": _batch_scatter,
    "scatter-add": _batch_scatter,
}
