"""The interface that the NumPyro and PyMC adapters implement, and their shared checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.core.density import Model
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.validation import InvalidStartError

Values = dict[str, Any]


class ModelAdapter(NamedTuple):
    """A model of another library, converted to the inputs of `sample`.

    Attributes:
        model: the log density of the unconstrained latent variables.
        args: the data arguments of `model`.
        default_position: unconstrained NumPy arrays, keyed by the latent variables' names.
        unconstrain: maps (constrained values, default position, *args) to the position updated
            with those values, and a flag for each value that is true if it is in the support.
        angle_names: the variables that are sampled as points in the plane.
    """

    model: Model
    args: tuple[Any, ...]
    default_position: Values
    unconstrain: Callable[..., tuple[Values, Values]]
    angle_names: tuple[str, ...] = ()


def embed_angle(angle: Array) -> Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1)


def check_no_discrete_sites(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"The latent variables {names} are discrete, and HMC requires gradients. "
            "Marginalize them out, as a mixture distribution does, or observe them."
        )


def check_in_support(name: str, in_support: dict[str, Array]) -> None:
    """Raise if a flag is false. The keys of `in_support` are paths within the argument `name`."""
    for path, flags in in_support.items():
        if not is_traced(flags) and not np.all(flags):
            raise InvalidStartError(f"{name}{path} is not strictly inside its constraint.")
