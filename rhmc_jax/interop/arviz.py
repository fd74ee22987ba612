"""A result as an ArviZ DataTree."""

from typing import Any

import jax
from arviz_base import from_dict

from rhmc_jax.api.result import Result
from rhmc_jax.core.density import Labels
from rhmc_jax.interop import named_arrays
from rhmc_jax.interop.named_arrays import flatten_by_name, sanitize_name


def to_datatree(result: Result) -> Any:
    """Build the groups `posterior` and `sample_stats`, in which each particle is a chain."""
    named_arrays.check_unbatched(result)
    if result.stats is None:
        raise ValueError('result has no draws: sample with keep="draws", or use result.summary().')
    posterior, labels = flatten_by_name(result.draws), result.labels or Labels({}, {})
    # A `keep` function may return a different shape under a parameter's name.
    shapes = {name: value.shape for name, value in flatten_by_name(result.mean).items()}
    dims = {
        name: [axis and sanitize_name(axis) for axis in axes]  # PyMC leaves an unnamed axis None
        for raw_name, axes in labels.dims.items()
        if (name := sanitize_name(raw_name)) in posterior
        and posterior[name].shape[2:] == shapes.get(name)
    }
    stats = {
        "lp": result.stats.logdensity,
        "acceptance_rate": result.stats.acceptance,
        "diverging": result.stats.diverged,
    }
    attributes = {
        "inference_library": "rhmc_jax",
        "converged": int(result.converged),
        "problems": "\n".join(result.problems),
        "warmup_gradients": int(result.warmup_gradients),
        "sampling_gradients": int(result.sampling_gradients),
    }
    return from_dict(
        {"posterior": posterior, "sample_stats": jax.device_get(stats)},
        sample_dims=named_arrays.SAMPLE_DIMS,
        dims=dims,
        coords={sanitize_name(axis): entries for axis, entries in labels.coords.items()},
        attrs={"posterior": attributes},
        check_conventions=False,  # it warns whenever chains outnumber draws
    )
