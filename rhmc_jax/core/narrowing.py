"""What narrowing to 32 bits does to a model, judged without float64."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array

from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.conversion import convert_args
from rhmc_jax.core.density import LogDensity, Model, trace_jaxpr, trace_model
from rhmc_jax.core.jax_internals import bypass_conversion_cache
from rhmc_jax.core.tracing import TracedFunction
from rhmc_jax.core.trees import Layout, PyTree, pack

_NEGLIGIBLE_ERROR = 1e-4  # the rounding error of entries up to about 2,000
_MAX_RELATIVE_ERROR = 0.01  # of an array's entries, in their standard deviation


def trace_perturbed(
    model: Model, layout: Layout, args: tuple[PyTree, ...]
) -> TracedFunction | None:
    """`model.compute_outputs` with the data rounded the other way, and short of saturation.

    Where that differs from the model, so does float64. None if nothing is worth perturbing.
    """

    def compute_outputs(layout: Layout, vector: Array, *args: PyTree) -> tuple[Array, Array | None]:
        return model.compute_outputs(layout, model.compute_clipped(layout, vector, *args), *args)

    packed = pack(convert_args(args))
    with bypass_conversion_cache(_perturb) as captured:
        function, _ = trace_model(compute_outputs, layout, jax.tree.map(_perturb, packed).tree)
    errors = map(_compute_rounding_error, [*packed.numbers, *captured])
    return function if model.clip or any(error > _NEGLIGIBLE_ERROR for error in errors) else None


def check_data_fit_32_bits(
    logdensity: LogDensity, layout: Layout, args: tuple[PyTree, ...]
) -> None:
    """Reject data that lose information, for entry points that never switch to float64."""
    if is_x64_enabled():
        return
    numbers = pack(args := convert_args(args)).numbers
    # A Python integer beyond 32 bits stops the trace, and is found among the `numbers`.
    with bypass_conversion_cache() as captured, contextlib.suppress(OverflowError):
        function, _ = trace_model(Model(logdensity).compute_logdensity, layout, args)
        numbers = _select_used(function, layout, numbers)
    for array in [*numbers, *captured]:
        error = _compute_rounding_error(array)
        is_float = jax.dtypes.issubdtype(np.result_type(array), np.floating) if error else False
        spread = np.std(np.extract(np.isfinite(array), array)) if is_float else 0
        is_constant = is_float and not spread
        if error > max(_NEGLIGIBLE_ERROR, _MAX_RELATIVE_ERROR * spread) and not is_constant:
            raise ValueError(
                f"32 bits lack the precision for the data from {np.nanmin(array)} to "
                f"{np.nanmax(array)}. Center or rescale them, or call "
                'jax.config.update("jax_enable_x64", True).'
            )


def _select_used(function: TracedFunction, layout: Layout, numbers: list[Any]) -> list[Any]:
    """The leaves of `args` that `function` reads. They are its last inputs but the position."""
    jaxpr = trace_jaxpr(function, layout)
    used = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    variables = jaxpr.invars[-1 - len(numbers) : -1]
    return [leaf for leaf, variable in zip(numbers, variables, strict=True) if id(variable) in used]


def _narrow(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """A host value, and the same as JAX would store it."""
    with np.errstate(all="ignore"):
        original = np.asarray(leaf)
        return original, original.astype(jax.dtypes.canonicalize_dtype(original.dtype))


def _compute_rounding_error(leaf: Any) -> float:
    if isinstance(leaf, Array) or np.result_type(leaf).itemsize < 8:
        return 0
    original, narrowed = _narrow(leaf)
    is_finite = np.isfinite(original)
    return float(np.max(np.abs(narrowed[is_finite] - original[is_finite]), initial=0))


def _perturb(leaf: Any) -> Any:
    """Round to the other neighbour in 32 bits, or for an integer, saturate instead of wrapping."""
    if _compute_rounding_error(leaf) <= _NEGLIGIBLE_ERROR:
        return leaf.view() if isinstance(leaf, np.ndarray) else leaf
    original, narrowed = _narrow(leaf)
    if original.dtype.kind != "f":
        limits = np.iinfo(narrowed.dtype)
        return np.clip(original, limits.min, limits.max).astype(narrowed.dtype)
    direction = np.where(original > narrowed, np.inf, -np.inf).astype(narrowed.dtype)
    return np.where(original == narrowed, narrowed, np.nextafter(narrowed, direction))
