"""Input checks shared by the entry points. They compile nothing, and let traced values pass."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.trees import Layout, PyTree, TreeStructure, is_numeric


class InvalidStartError(ValueError):
    """The model cannot be evaluated at the starts, at least in the precision that was tried."""


def validate_count(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as a Python integer of at least `minimum`."""
    if is_traced(value):
        raise TypeError(f"{name} must be a Python integer, not a traced value: make it static.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if not minimum <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {minimum} and below 2**31; got {value}.")
    return int(value)


def validate_number(
    name: str, value: Any, predicate: Callable[[float], bool], expected: str
) -> Any:
    """`value` as a Python float, so that 2 and 2.5 share a compilation; a tracer as it is."""
    if not is_numeric(value) or np.ndim(value) != 0:
        raise TypeError(f"{name} must be one number; got {value!r}.")
    if is_traced(value):
        return value
    if not predicate(float(value)):
        raise ValueError(f"{name} must be {expected}; got {value}.")
    return float(value)


def validate_positive(name: str, value: Any) -> Any:
    return validate_number(name, value, lambda x: 0 < x < np.inf, "positive and finite")


def validate_non_negative(name: str, value: Any) -> Any:
    return validate_number(name, value, lambda x: 0 <= x < np.inf, "non-negative and finite")


def validate_key(value: Any) -> None:
    """Reject anything but one random key, typed or legacy."""
    dtype = getattr(value, "dtype", None)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (value.ndim == 0 if is_typed else dtype == np.uint32 and value.ndim == 1):
        raise TypeError(f"key must be one random key, such as jax.random.key(0); got {value!r}.")


def validate_position(name: str, tree: PyTree, batch_axes: int = 0) -> Layout:
    """The layout of one position in `tree`, which must hold real, finite numbers."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not (is_numeric(leaf) or isinstance(leaf, complex)):
            continue
        leaf_name = name + jax.tree_util.keystr(path)
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", None), jax.dtypes.prng_key):
            raise TypeError(f"{leaf_name} is a random key: pass it through args instead.")
        if np.iscomplexobj(leaf):
            raise TypeError(f"{leaf_name} is complex: split it into real and imaginary parts.")
        if not all(np.isfinite(part).all() for part in _get_local_shards(leaf)):
            raise ValueError(f"{leaf_name} holds NaN or infinity: start from finite values.")
    layout = Layout.infer(tree, batch_axes)
    if layout.size == 0:
        raise ValueError(f"{name} is empty: it needs at least one number.")
    return layout


def validate_particles(name: str, tree: PyTree) -> tuple[Layout, int]:
    """The layout and the number of positions batched on the leading axis of every leaf."""
    shapes = [np.shape(leaf) for leaf in TreeStructure.split(tree)[1]]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"Every leaf of {name} needs the same leading axis, with one entry for each particle; "
            f"got shapes {shapes}."
        )
    layout = validate_position(name, tree, batch_axes=1)
    return layout, validate_count(f"The number of {name}", shapes[0][0])


def _get_local_shards(leaf: Any) -> list[np.ndarray]:
    """The shards of `leaf` that this process can read: none of a tracer."""
    if is_traced(leaf):
        return []
    if isinstance(leaf, jax.Array):
        return [np.asarray(shard.data) for shard in leaf.addressable_shards]
    return [np.asarray(leaf)]
