"""Array operations that take their namespace, NumPy or `jax.numpy`, from their arguments.

A function written with them runs in NumPy on NumPy arrays, and traces under `jax.jit`. The
executor chooses between the two; see `backends.cpu.executor`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")
_HOST_TYPES = (np.ndarray, np.generic, int, float)


def has_jax_array(*values: Any) -> bool:
    """Whether any of `values`, or of the items of a list or tuple among them, is a JAX array."""
    for value in values:
        if isinstance(value, _HOST_TYPES):  # faster than the test for `Array`
            continue
        if has_jax_array(*value) if isinstance(value, list | tuple) else isinstance(value, Array):
            return True
    return False


def get_namespace(*values: Any) -> Any:
    """Return `jax.numpy` or `numpy`, for functions such as `eye` that take no array."""
    return jnp if has_jax_array(*values) else np


class _Dispatcher:
    """A stateless namespace: `xp.log(x)` is `get_namespace(x).log(x)`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return getattr(get_namespace(*args), name)(*args, **kwargs)

        setattr(self, name, dispatch)
        return dispatch


if TYPE_CHECKING:
    import jax.numpy as xp
else:
    xp = _Dispatcher()


def is_x64_enabled() -> bool:
    return jax.enable_x64.value


def optimization_barrier(values: T) -> T:
    """Keep XLA from fusing across `values`: on a CPU that can repeat work, and not vectorize it."""
    return jax.lax.optimization_barrier(values) if has_jax_array(values) else values


def matmul(a: Array, b: Array) -> Array:
    """Multiply at full precision, which is not the default of GPUs and TPUs."""
    return jnp.matmul(a, b, precision="highest") if has_jax_array(a, b) else a @ b


def dot(a: Array, b: Array) -> Array:
    """Σ a·b over the last axis, with no temporary for the products."""
    return jnp.sum(a * b, axis=-1) if has_jax_array(a, b) else np.vecdot(a, b)


def build_identity(size: int, like: Array) -> Array:
    """The identity matrix, with the namespace and dtype of `like`."""
    return get_namespace(like).eye(size, dtype=like.dtype)


def build_indices(values: Array, axis: int = -1) -> Array:
    """0, 1, ... along `axis` of `values`, in their namespace."""
    return get_namespace(values).arange(values.shape[axis], dtype=np.int32)


def cholesky(matrix: Array) -> Array:
    """Factorize from the lower triangle; NaN if that is not positive definite."""
    if has_jax_array(matrix):
        return jnp.linalg.cholesky(matrix, symmetrize_input=False)
    return _apply_or_nan(np.linalg.cholesky, matrix)


def invert_lower(factor: Array) -> Array:
    if not has_jax_array(factor):
        return _apply_or_nan(np.linalg.inv, factor)
    identity = jnp.broadcast_to(build_identity(factor.shape[-1], factor), factor.shape)
    return jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


def _apply_or_nan(function: Callable[..., Any], matrix: Any) -> Any:
    try:
        return function(matrix)
    except np.linalg.LinAlgError:
        if matrix.ndim > 2:
            return np.stack([_apply_or_nan(function, one) for one in matrix])
        return np.full_like(matrix, np.nan)


def take_rows(values: Array, index: Array) -> Array:
    if has_jax_array(values, index):
        return jnp.asarray(values).at[index].get(mode="promise_in_bounds")
    return values[index]


def add_rows(values: Array, index: Array, rows: Array) -> Array:
    """`values` with each of `rows` added to the row at its `index`."""
    if has_jax_array(values, index, rows):
        return jnp.asarray(values).at[index].add(rows, mode="promise_in_bounds")
    total = np.array(values)
    np.add.at(total, index, rows)
    return total  # type: ignore[return-value]
