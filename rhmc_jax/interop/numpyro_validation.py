"""NumPyro's checks of parameters and observations, which it skips for traced values.

Running the model op by op would apply them too, but compiles every operation by itself.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import is_dependent

Site = dict[str, Any]


def find_violations(sites: dict[str, Site]) -> dict[str, Array]:
    """Map each condition's error message to whether it is violated, in the order of the sites."""
    violations: dict[str, Array] = OrderedDict()  # JAX sorts the keys of a plain dict
    for name, site in sites.items():
        if site["type"] != "sample":
            continue
        for distribution in _iterate_distributions(site["fn"]):
            for parameter, value in _get_validated_parameters(distribution).items():
                constraint = distribution.arg_constraints[parameter]
                message = (
                    f"Site {name!r}: {type(distribution).__name__} distribution got invalid "
                    f"{parameter} parameter, which must satisfy the constraint "
                    f"{type(constraint).__name__.lstrip('_')}."
                )
                violations[message] = violations.get(message, False) | ~jnp.all(constraint(value))
        if site["is_observed"]:
            message = (
                f"Site {name!r} has no finite log probability at the initial position: check its "
                "data for NaN and for values outside the support of its distribution."
            )
            violations[message] = ~(jnp.sum(site["fn"].log_prob(site["value"])) > -jnp.inf)
    return violations


def _iterate_distributions(value: Any) -> Iterator[Distribution]:
    """Yield a distribution and those nested in it, such as the components of a mixture."""
    if isinstance(value, Distribution):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for member in value:
            yield from _iterate_distributions(member)


def _get_validated_parameters(distribution: Distribution) -> dict[str, Any]:
    if not distribution._validate_args:
        return {}
    return {
        parameter: value
        for parameter, value in distribution.get_args().items()
        if value is not None and not is_dependent(distribution.arg_constraints[parameter])
    }
