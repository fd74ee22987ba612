"""Selection and branching on pytrees, in Python for a NumPy condition and staged for a JAX one."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from rhmc_jax.core.arrays import has_jax_array, xp

T = TypeVar("T")


def select(mask: Any, chosen: T, other: T) -> T:
    """For each particle, its columns of `chosen` where `mask` holds and of `other` elsewhere."""
    if np.ndim(mask) == 0 and not has_jax_array(mask):
        return chosen if mask else other
    return jax.tree.map(lambda a, b: a if a is b else xp.where(mask, a, b), chosen, other)


def apply_if(condition: Any, function: Callable[[T], T], state: T) -> T:
    """`function(state)` if `condition` holds, else `state`."""
    if not has_jax_array(condition):
        return function(state) if condition else state
    # Under vmap a `cond` always runs its branch; a loop runs only if some batch member needs it.
    carry = (condition, state)
    return jax.lax.while_loop(lambda c: c[0], lambda c: (False, function(c[1])), carry)[1]


@custom_vmap
def unvmap_any(flags: Array) -> Array:
    """Whether any flag is set, in any member of an enclosing `vmap`.

    A batched predicate makes a loop copy its whole carry on every pass, and `cond` run both
    branches. This one is never batched, so use it only where extra work changes nothing.
    """
    return jnp.any(flags)


unvmap_any.def_vmap(lambda size, is_batched, flags: (unvmap_any(flags), False))
