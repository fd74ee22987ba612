"""Traversal of a jaxpr, and an estimate of its cost."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params, subjaxprs

_TERMS_PER_OPERATION = 16  # a matrix product is that much faster than elementwise arithmetic


def iterate_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of `jaxpr` and of all the jaxprs nested in it."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from iterate_equations(inner)


def count_operations(jaxpr: Any) -> int:
    """The number of elements that `jaxpr` computes."""
    total = 0
    for equation in jaxpr.eqns:
        nested = sum(map(count_operations, jaxprs_in_params(equation.params)))
        outputs = sum(getattr(value.aval, "size", 0) for value in equation.outvars)
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            term_count = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            outputs *= 1 + term_count // _TERMS_PER_OPERATION
        total += max(nested * equation.params.get("length", 1), outputs)
    return total
