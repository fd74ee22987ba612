"""The caller's model, and its traced form as functions of one flattened position."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp
from rhmc_jax.core.conversion import convert_args
from rhmc_jax.core.tracing import TracedFunction, call_compiled, describe_input, trace_function
from rhmc_jax.core.trees import Layout, PyTree

LogDensity = Callable[..., Array]


class Evaluation(NamedTuple):
    """Positions with the log density and its gradient there, one column per particle."""

    position: Array
    logdensity: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        """For each particle, whether its density and its whole gradient are."""
        return xp.isfinite(self.logdensity) & xp.all(xp.isfinite(self.gradient), axis=0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """Names for the axes of reported parameters, and for the entries along them, as in ArviZ."""

    dims: dict[str, list[str]]
    coords: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Model:
    """A log density, and how its results are reported. Functions take `(position, *args)`.

    Attributes:
        logdensity: returns a scalar.
        postprocess_fn: returns the pytree to report; None reports the position itself.
        labels: names for the axes of what is reported.
        clip: returns the nearest position at which no transform saturates.
        validate: returns a dict from error messages to whether their condition is violated.
        unconstrain: takes `(name, starts, batch_axes, *args)`, with the name and the value of
            `init` or `particles`, and returns them in the coordinates that are sampled.
    """

    logdensity: LogDensity
    postprocess_fn: Callable[..., PyTree] | None = None
    labels: Labels | None = None
    clip: Callable[..., PyTree] | None = None
    validate: Callable[..., dict[str, Array]] | None = None
    unconstrain: Callable[..., PyTree] | None = None

    def compute_logdensity(self, layout: Layout, vector: Array, *args: PyTree) -> Array:
        """The log density of one flattened position."""
        value = self.logdensity(layout.unflatten(vector), *args)
        if value is None:
            raise ValueError("The log density must return a scalar, but it returned None.")
        if not isinstance(value, Array | float | int) or jnp.ndim(value) != 0:
            raise ValueError(
                "The log density must return a scalar, but it returned "
                f"{jax.tree.map(jnp.shape, value)}-shaped output. Sum its terms."
            )
        return jnp.asarray(value, vector.dtype)

    def compute_gradient(
        self, layout: Layout, vector: Array, *args: PyTree, guard: bool
    ) -> tuple[Array, Array]:
        """The log density of one flattened position and its gradient, finite if `guard` is set."""
        is_wide = vector.dtype == np.float64  # float32 saturates before the density is linear
        inner = self.compute_clipped(layout, vector, *args) if is_wide else vector
        value, pull_back = jax.vjp(lambda x: self.compute_logdensity(layout, x, *args), inner)
        (gradient,) = pull_back(jnp.ones_like(value))
        if guard:
            # In a branch that `where` discards, a zero cotangent meets a NaN, infinite or zero
            # residual. Any force keeps the transition exact, so 0 replaces what is left.
            (guarded,) = jax.tree.map(_replace_singular, pull_back)(jnp.ones_like(value))
            gradient = jnp.where(jnp.isfinite(gradient), gradient, guarded)
            gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        if inner is not vector:
            # Within rounding of a boundary, a density is a power of the distance to it, and so
            # linear in the unconstrained coordinate.
            value += jnp.sum(jnp.where(vector == inner, 0, gradient * (vector - inner)))
        return value, gradient

    def compute_reported(
        self, layout: Layout, vector: Array, *args: PyTree
    ) -> tuple[Array, Layout]:
        """What is reported of one flattened position, flattened, and its layout."""
        assert self.postprocess_fn is not None
        reported = self.postprocess_fn(layout.unflatten(vector), *args)
        return Layout.infer(reported).flatten(reported), Layout.infer(reported)

    def compute_outputs(
        self, layout: Layout, vector: Array, *args: PyTree
    ) -> tuple[Array, Array | None]:
        """The log density of one flattened position, and its reported vector if it has one."""
        reported = self.postprocess_fn and self.compute_reported(layout, vector, *args)[0]
        return self.compute_logdensity(layout, vector, *args), reported

    def compute_clipped(self, layout: Layout, vector: Array, *args: PyTree) -> Array:
        if self.clip is None:
            return vector
        return layout.flatten(self.clip(layout.unflatten(vector), *args))

    def find_violations(self, layout: Layout, vector: Array, *args: PyTree) -> dict[str, Array]:
        assert self.validate is not None
        return self.validate(layout.unflatten(vector), *args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Density:
    """A model as it was when traced. The leaves are its data, so new data compiles nothing."""

    layout: Layout
    value_and_gradient: TracedFunction
    postprocess_fn: TracedFunction | None  # `Model.compute_reported`
    reported_layout: Layout
    validate: TracedFunction | None  # `Model.find_violations`

    @classmethod
    def trace(
        cls,
        model: LogDensity | Model,
        layout: Layout,
        args: tuple[PyTree, ...],
        guard: bool = False,
    ) -> "Density":
        """Trace `model` on positions of `layout` and `args`. See `Model.compute_gradient`."""
        model, args = model if isinstance(model, Model) else Model(model), convert_args(args)
        compute_gradient = functools.partial(model.compute_gradient, guard=guard)
        gradient, _ = trace_model(compute_gradient, layout, args)
        postprocess_fn, reported_layout, validate = None, layout, None
        if model.postprocess_fn is not None:
            postprocess_fn, (_, reported_layout) = trace_model(model.compute_reported, layout, args)
        if model.validate is not None:
            validate, _ = trace_model(model.find_violations, layout, args)
        return cls(layout, gradient, postprocess_fn, reported_layout, validate)


def _replace_singular(residual: Any) -> Any:
    if not (isinstance(residual, Array) and jnp.issubdtype(residual.dtype, jnp.floating)):
        return residual
    is_regular = jnp.isfinite(residual) & (residual != 0)
    return jnp.where(is_regular, residual, float(jnp.finfo(residual.dtype).tiny) ** 0.5)


def trace_model(
    method: Callable[..., PyTree], layout: Layout, args: tuple[PyTree, ...]
) -> tuple[TracedFunction, PyTree]:
    """Trace `method(layout, vector, *args)` as a function of one flattened position."""
    vector = describe_input((layout.size,), layout.dtype)
    # By default GPUs and TPUs round matrix products so coarsely that Metropolis goes wrong.
    with jax.default_matmul_precision("highest"):
        return trace_function(functools.partial(method, layout), vector, args=args)


def trace_jaxpr(function: TracedFunction, layout: Layout) -> Any:
    """The jaxpr of a function from `trace_model`, with its data and then the position as inputs."""
    return call_compiled.trace(function, describe_input((layout.size,), layout.dtype)).jaxpr.jaxpr
