"""Conversion between the caller's pytrees and the matrices that the sampler works on.

An ensemble is a matrix with one column per particle. With the particles on the last axis every
per-particle scalar broadcasts without reshaping, and the arithmetic vectorizes at any dimension.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp

PyTree = Any
Value = Any  # an array that may be JAX's or NumPy's, or a Python number


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is traced. A Python bool is a switch, and stays static."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUmM"
    return isinstance(leaf, Array | int | float) and not isinstance(leaf, bool)


@dataclasses.dataclass(frozen=True)
class TreeStructure:
    """A pytree without its numeric leaves: hashable, so that `jit` can hold it static."""

    treedef: Any
    static_leaves: tuple[tuple[int, Any], ...]  # leaves such as activation functions, by index

    @classmethod
    def split(cls, tree: PyTree) -> tuple["TreeStructure", list[Any]]:
        leaves, treedef = jax.tree.flatten(tree)
        static_leaves = tuple((i, leaf) for i, leaf in enumerate(leaves) if not is_numeric(leaf))
        return cls(treedef, static_leaves), [leaf for leaf in leaves if is_numeric(leaf)]

    def fill(self, numbers: list[Any]) -> PyTree:
        leaves = list(numbers)
        for index, leaf in self.static_leaves:
            leaves.insert(index, leaf)
        return jax.tree.unflatten(self.treedef, leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """Any pytree as one whose leaves are all numbers, so that it can cross `jit` and `scan`."""

    structure: TreeStructure = dataclasses.field(metadata={"static": True})
    numbers: list[Any]

    @property
    def tree(self) -> PyTree:
        return self.structure.fill(self.numbers)


def pack(tree: PyTree) -> PackedTree:
    return PackedTree(*TreeStructure.split(tree))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The order, shapes and dtypes of a position's leaves in its flattened vector."""

    structure: TreeStructure
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def infer(cls, position: PyTree, batch_axes: int = 0) -> "Layout":
        """The layout of one position; integer leaves become floats."""
        structure, leaves = TreeStructure.split(position)
        shapes = tuple(np.shape(leaf)[batch_axes:] for leaf in leaves)
        return cls(structure, shapes, tuple(_get_float_dtype(leaf) for leaf in leaves))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def dtype(self) -> np.dtype:
        """The type of the vector: the widest leaf's, and at least float32."""
        return np.dtype(f"float{8 * max(4, *(dtype.itemsize for dtype in self.dtypes))}")

    def widen(self) -> "Layout":
        """The same layout with every leaf in float64."""
        return dataclasses.replace(self, dtypes=(np.dtype(np.float64),) * len(self.dtypes))

    def flatten(self, position: PyTree) -> Array:
        leaves = TreeStructure.split(position)[1]
        return jnp.concatenate([jnp.ravel(leaf).astype(self.dtype) for leaf in leaves])

    def split_leaves(self, vectors: Any) -> list[Any]:
        """The numeric leaves of vectors lying on the last axis; leading axes are kept."""
        offsets = np.cumsum(self.sizes)[:-1]
        pieces = zip(xp.split(vectors, offsets, axis=-1), self.shapes, self.dtypes, strict=True)
        return [v.reshape(v.shape[:-1] + shape).astype(dtype) for v, shape, dtype in pieces]

    def unflatten(self, vectors: Any) -> PyTree:
        return self.structure.fill(self.split_leaves(vectors))

    def stack_particles(self, particles: PyTree) -> Array:
        """The ensemble matrix of positions batched on their leading axis."""
        leaves = zip(TreeStructure.split(particles)[1], self.sizes, strict=True)
        rows = [xp.reshape(leaf, (len(leaf), size)).T.astype(self.dtype) for leaf, size in leaves]
        return xp.concatenate(rows)

    def list_paths(self) -> list[Any]:
        indexed = self.structure.fill(list(range(len(self.shapes))))
        return [path for path, leaf in jax.tree.leaves_with_path(indexed) if is_numeric(leaf)]

    def select_shared(self, source: "Layout", vector: Array, default: float) -> Array:
        """A `vector` of `source` in this layout, with `default` for the leaves that it lacks."""
        keys = zip(source.list_paths(), source.shapes, strict=True)
        leaves = dict(zip(keys, xp.split(vector, np.cumsum(source.sizes)[:-1]), strict=True))
        pieces = (
            leaves.get((path, shape), np.full(math.prod(shape), default, vector.dtype))
            for path, shape in zip(self.list_paths(), self.shapes, strict=True)
        )
        return xp.concatenate(list(pieces))

    def list_names(self) -> list[str]:
        """A name such as `effects.slope[3]` for each entry of the vector."""
        return [
            (jax.tree_util.keystr(path, simple=True, separator=".") or "x")
            + (str(list(index)) if index else "")
            for path, shape in zip(self.list_paths(), self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]


def _get_float_dtype(leaf: Any) -> np.dtype:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
