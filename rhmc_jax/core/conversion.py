"""Positions and data as callers pass them, converted to plain arrays or rejected by name."""

import dataclasses
import enum
import numbers
from typing import Any

import jax
import numpy as np

from rhmc_jax.core.trees import PyTree, is_numeric


def convert_args(args: Any) -> tuple[PyTree, ...]:
    """`args` with plain arrays for its array-like leaves. Other objects reach the density as is."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(data,); got {type(args).__name__}.")

    def convert_leaf(path: Any, leaf: Any) -> Any:
        name = "args" + jax.tree_util.keystr(path)
        if is_table(leaf):  # the density may expect either its columns or a matrix
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, which JAX cannot trace. Pass dict(table) for "
                "its columns, or table.to_numpy() for a matrix."
            )
        return convert_array(name, leaf)

    return jax.tree.map_with_path(convert_leaf, tuple(args))


def convert_position(name: str, position: PyTree) -> PyTree:
    """`position` with plain arrays for its array-like leaves; `name` is its parameter's."""

    def convert_leaf(path: Any, leaf: Any) -> Any:
        leaf_name = name + jax.tree_util.keystr(path)
        leaf = convert_array(leaf_name, leaf)
        if not (is_numeric(leaf) or isinstance(leaf, complex)) and _contains_numbers(leaf):
            raise TypeError(
                f"{leaf_name} is a {type(leaf).__name__}, which is neither an array nor a pytree, "
                "so its numbers cannot be sampled. Pass arrays in a dict or a NamedTuple, or "
                "register a dataclass with jax.tree_util.register_dataclass."
            )
        return leaf

    return jax.tree.map_with_path(convert_leaf, position)


def is_table(leaf: Any) -> bool:
    """Whether `leaf` is a data frame."""
    return _is_array_like(leaf) and hasattr(type(leaf), "columns")


def is_foreign_array(leaf: Any) -> bool:
    """Whether `leaf` is array-like, but not a plain array of NumPy or JAX."""
    return _is_array_like(leaf) and type(leaf) is not np.ndarray


def convert_array(name: str, leaf: Any) -> Any:
    """An array-like `leaf`, such as a pandas Series, as a new NumPy view; any other unchanged."""
    if not _is_array_like(leaf):
        return leaf
    if np.ma.isMaskedArray(leaf) and np.ma.is_masked(leaf):
        raise ValueError(
            f"{name} is a masked array with {np.ma.count_masked(leaf)} masked entries, and JAX has "
            "no masked arrays. Remove them, or pass array.filled(value) and array.mask separately."
        )
    array = np.asarray(leaf)
    if not is_numeric(array):
        raise TypeError(
            f"{name} is a {type(leaf).__name__} of dtype {getattr(leaf, 'dtype', array.dtype)}, "
            "which JAX cannot trace. Convert its entries to numbers."
        )
    return array.view()  # JAX caches its conversions by identity, and would miss an edit in place


def _is_array_like(leaf: Any) -> bool:
    # Asking the type spares a class such as np.float32, whose instances have the method.
    is_foreign = hasattr(type(leaf), "__array__") and not isinstance(leaf, jax.Array | jax.Ref)
    return is_foreign and not isinstance(leaf, np.generic)


def _contains_numbers(leaf: Any) -> bool:
    """Whether a leaf that would be held fixed was probably meant to be sampled."""
    if isinstance(leaf, numbers.Number | range | set | frozenset):
        return not isinstance(leaf, bool)
    if isinstance(leaf, enum.Enum):
        return False
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        members = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
    else:
        members = [] if callable(leaf) else list(getattr(leaf, "__dict__", {}).values())
    return any(is_numeric(member) or _is_array_like(member) for member in jax.tree.leaves(members))
