"""A result's arrays by name, for libraries that do not accept pytrees."""

import jax
import jax.numpy as jnp
import numpy as np

from rhmc_jax.api.result import Result
from rhmc_jax.core.trees import PyTree, is_numeric

SAMPLE_DIMS = ["chain", "draw"]


def check_unbatched(result: Result) -> None:
    if np.ndim(result.converged):
        raise ValueError(
            "result is a batch; select one run with jax.tree.map(lambda v: v[i], ...)."
        )


def flatten_by_name(tree: PyTree) -> dict[str, np.ndarray]:
    """Copy the numeric leaves of a pytree to the host, keyed by their paths."""
    arrays: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_numeric(leaf):
            continue
        name = sanitize_name(jax.tree_util.keystr(path, simple=True, separator=".") or "x")
        while name in arrays:
            name += "_"
        is_low_precision = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        arrays[name] = np.asarray(leaf, np.float32 if is_low_precision else None)
    return arrays


def sanitize_name(name: str) -> str:
    """Escape slashes, which a DataTree parses as paths, and the names in `SAMPLE_DIMS`."""
    return name.replace("/", ".") + "_" * (name in SAMPLE_DIMS)
