"""A model in float64 on the caller's original data, with JAX's global configuration untouched."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.conversion import convert_args
from rhmc_jax.core.density import Model, trace_jaxpr, trace_model
from rhmc_jax.core.jax_internals import is_traced, is_transforming
from rhmc_jax.core.jaxprs import iterate_equations
from rhmc_jax.core.tracing import TracedFunction
from rhmc_jax.core.trees import Layout, PyTree

T = TypeVar("T")


def can_switch_to_float64() -> bool:
    """Inside a transformation, JAX lowers everything under the outermost x64 setting."""
    return not is_transforming()


def trace_reference(
    model: Model, layout: Layout, args: tuple[PyTree, ...]
) -> TracedFunction | None:
    """`model.compute_outputs` in float64, or None if the model or the device cannot use that."""
    if jax.default_backend() not in ("cpu", "gpu"):
        return None

    def compute_outputs(layout: Layout, vector: Array, *args: PyTree) -> tuple[Array, Array | None]:
        return model.compute_outputs(layout.widen(), vector.astype(np.float64), *args)

    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        try:
            reference, _ = trace_model(compute_outputs, layout, convert_args(args))
        except (TypeError, ValueError):  # it fixes a type, as the float32 carry of a scan does
            return None
        jaxpr = trace_jaxpr(reference, layout)
    is_unusable = jaxpr.effects or any(map(_depends_on_width, iterate_equations(jaxpr)))
    return None if is_unusable else reference


def _depends_on_width(equation: Any) -> bool:
    """Code outside XLA may take float32 alone, and a key gives other numbers at 64 bits."""
    name = equation.primitive.name
    is_foreign = "callback" in name or name in ("ffi_call", "pallas_call")
    return is_foreign or equation.params.get("bit_width") == 64


def call_in_float64(predicate: Callable[..., Array], *args: PyTree) -> Array:
    """`predicate(*args)` with x64 enabled, also inside a transformation that has it disabled."""
    if not is_transforming():
        with jax.enable_x64():
            return predicate(*args)
    leaves, treedef = jax.tree.flatten(args)
    tracers = {index: leaf for index, leaf in enumerate(leaves) if is_traced(leaf)}
    # Concrete leaves become constants, because an argument would be narrowed to 32 bits.
    constants = [None if index in tracers else leaf for index, leaf in enumerate(leaves)]

    def call_predicate(values: dict[int, Array]) -> Array:
        merged = [values.get(index, leaf) for index, leaf in enumerate(constants)]
        return predicate(*jax.tree.unflatten(treedef, merged))

    return _call_exported(call_predicate, jax.lax.stop_gradient(tracers))


def _call_exported(predicate: Callable[[PyTree], Array], values: PyTree) -> Array:
    """JAX batches and lowers a jaxpr under the outermost x64 setting, but not an exported one."""

    @custom_vmap
    def call(values: PyTree) -> Array:
        shapes = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), values)
        with jax.enable_x64():
            exported = jax.export.export(jax.jit(predicate))(shapes)
        # A caller may lower this trace for another platform, which need not have float64.
        return jax.lax.platform_dependent(
            values,
            default=lambda _: jnp.zeros(exported.out_avals[0].shape, bool),
            **dict.fromkeys(exported.platforms, exported.call),
        )

    @call.def_vmap
    def call_batched(size: int, is_batched: list[PyTree], values: PyTree) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
        return _call_exported(jax.vmap(predicate, axes, axis_size=size), values), True

    return call(values)


def export_arrays(tree: T) -> T:
    """`tree` with NumPy arrays if it holds float64, on which JAX cannot compute without x64."""
    dtypes = (leaf.dtype for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    if is_x64_enabled() or np.dtype(np.float64) not in dtypes:
        return tree

    def export_array(leaf: Any) -> Any:
        is_array = isinstance(leaf, Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        is_local = is_array and (leaf.is_fully_addressable or leaf.is_fully_replicated)
        return np.asarray(leaf) if is_local else leaf

    return jax.tree.map(export_array, tree)
