"""Particles split over devices by JAX's sharding, which also pools the reductions over them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding

from rhmc_jax.core.jax_internals import is_traced, is_transforming
from rhmc_jax.core.trees import PyTree

T = TypeVar("T")
_AXIS = "particles"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ParticleSharding:
    """All the devices of a mesh along one automatic axis, or with None the default device."""

    mesh: Mesh | None = None

    @classmethod
    def infer(cls, mesh: Any, particles: PyTree) -> "ParticleSharding":
        """The devices of `mesh`, or else those over which `particles` are already sharded."""
        if mesh is None and not is_traced(particles):
            shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(particles))
            mesh = next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}.")
        # With explicit axes, every product over particles would need an output sharding.
        return cls(Mesh(np.ravel(mesh.devices), (_AXIS,), axis_types=(AxisType.Auto,)))

    @property
    def device_count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def check_divisible(self, num_particles: int) -> None:
        if num_particles % self.device_count:
            raise ValueError(
                f"{num_particles} particles cannot be split evenly over {self.device_count} "
                f"devices. Use a multiple of {self.device_count}."
            )

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Override the caller's mesh outside `jit`, and strict promotion, which counts violate."""
        keeps_mesh = self.mesh is None or is_transforming()
        context = contextlib.nullcontext() if keeps_mesh else jax.set_mesh(self.mesh)
        with context, jax.numpy_dtype_promotion("standard"):
            yield

    def split(self, tree: T, axis: int = -1) -> T:
        """Shard every leaf along `axis`, which indexes the particles."""
        return self._apply(tree, lambda leaf: [None] * (axis % np.ndim(leaf)) + [_AXIS])

    def replicate(self, tree: T) -> T:
        return self._apply(tree, lambda _: [])

    def transfer(self, tree: T) -> T:
        """Like `replicate`, but NumPy leaves become JAX arrays on a single device too."""
        return jax.device_put(tree) if self.mesh is None else self.replicate(tree)

    def _apply(self, tree: T, get_spec: Any) -> T:
        if (mesh := self.mesh) is None:
            return tree
        if mesh.is_multi_process:  # JAX would compare 64-bit values with their own rounding
            tree = jax.tree.map(_narrow_host_value, tree)
        shardings = jax.tree.map(lambda leaf: NamedSharding(mesh, jax.P(*get_spec(leaf))), tree)
        shard = jax.lax.with_sharding_constraint if is_traced(tree) else jax.device_put
        return shard(tree, shardings)


def _narrow_host_value(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf, jax.numpy.result_type(leaf))
