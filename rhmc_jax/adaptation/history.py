"""A record of warm-up, of fixed size, for plots."""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp

_ROW_COUNT = 256


class History(NamedTuple):
    """One entry for each round of warm-up. Late rounds are thinned, and unused entries are NaN."""

    gradients: Array
    logdensity: Array  # a mean that discounts outliers
    acceptance: Array
    step_size: Array
    num_steps: Array


def init_history(dtype: np.dtype) -> np.ndarray:
    """A table with a column for each field of `History`."""
    return np.full((_ROW_COUNT, len(History._fields)), np.nan, dtype)


def record_round(table: Array, round_index: Array, entry: History) -> Array:
    row = xp.minimum(round_index, 120 + round_index // 8).clip(max=_ROW_COUNT - 1)
    return xp.where(row == np.arange(_ROW_COUNT)[:, None], xp.array(entry, table.dtype), table)
