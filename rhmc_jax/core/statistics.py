"""Robust statistics over the particles, which lie on the last axis."""

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import dot, xp

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def subsample_particles(values: Array, size: int = 256) -> Array:
    """At most `size` particles, at irregular strides that no pattern in the starts can share."""
    count = values.shape[-1]
    if count <= size:
        return values
    offsets = np.arange(size) * _GOLDEN_RATIO % 1
    return values[..., ((np.arange(size) + offsets) * count / size).astype(np.int32)]


def get_quantile(ordered: Array, level: float) -> Array:
    """The quantile at `level` of values that are sorted on their last axis."""
    return ordered[..., int(level * (ordered.shape[-1] - 1))]


def estimate_quantile(values: Array, level: float, sample_size: int = 256) -> Array:
    """A quantile over the particles, from a subsample that is cheap to sort."""
    return get_quantile(xp.sort(subsample_particles(values, sample_size)), level)


def center_rows(values: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted mean of each row, and the deviations from it."""
    mean = dot(values, weights)
    return mean, values - mean[..., None]
