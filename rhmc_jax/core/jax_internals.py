"""Every use of JAX that has no stability guarantee: tracers, and the caches of a trace."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state, jaxprs_in_params

from rhmc_jax.core.jaxprs import iterate_equations

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_trace_number, _trace_numbers = jax.make_user_context(0), itertools.count(1)
_conversion_lock = threading.RLock()


eval_jaxpr = jax.core.eval_jaxpr


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transforming() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


def has_nested_user_function(jaxpr: Any) -> bool:
    """Whether `jaxpr` has control flow, or a `jit` of a function that is not JAX's own.

    Control flow counts even inside JAX's functions, since some take the caller's, as `odeint` does.
    """
    return any(
        equation.primitive.name not in ("jit", "custom_jvp_call")
        or not (inner.debug_info.func_filename or "").startswith(_JAX_DIRECTORY)
        for equation in iterate_equations(jaxpr)
        if not equation.primitive.name.startswith("scatter")  # its jaxpr is a fixed operator
        for inner in jaxprs_in_params(equation.params)
    )


def bypass_trace_cache() -> contextlib.AbstractContextManager[None]:
    """Trace nested functions again, which JAX caches by identity. This doubles a trace's time."""
    return _trace_number(next(_trace_numbers))


@contextlib.contextmanager
def bypass_conversion_cache(
    substitute: Callable[[np.ndarray], np.ndarray] = np.ndarray.view,
) -> Iterator[list[np.ndarray]]:
    """Convert captured NumPy arrays from their current contents, at the current precision.

    While any trace holds the 32-bit copy of an array, JAX returns that copy for the same array
    object: after an edit in place, and up to JAX 0.12.2 with x64 enabled too. A view is another
    object. JAX has no supported hook at this conversion, so this uses a private name.

    `substitute` returns the new array object to convert in place of a captured one. The context
    yields the list of the arrays that have been converted.
    """
    from jax._src import dtypes

    originals: list[np.ndarray] = []  # which also keeps their ids unique
    substitutes: dict[tuple[int, bool], np.ndarray] = {}  # one each, to stay one constant

    def convert_substitute(value: Any) -> Any:
        if type(value) is not np.ndarray:
            return convert(value)
        if (key := (id(value), jax.enable_x64.value)) not in substitutes:
            originals.append(value)
            substitutes[key] = substitute(value)
        return convert(substitutes[key])

    with _conversion_lock:
        convert, dtypes.canonicalize_value = dtypes.canonicalize_value, convert_substitute
        try:
            yield originals
        finally:
            dtypes.canonicalize_value = convert
