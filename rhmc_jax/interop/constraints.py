"""Constrained parameters, through NumPyro's constraints and transforms."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr
from numpyro.distributions import transforms
from numpyro.distributions.constraints import Constraint, simplex
from numpyro.distributions.transforms import ExpTransform, SigmoidTransform, Transform, biject_to

from rhmc_jax.core import validation
from rhmc_jax.core.density import LogDensity, Model
from rhmc_jax.core.tracing import call_compiled, trace_function
from rhmc_jax.core.trees import PackedTree, PyTree, is_numeric, pack
from rhmc_jax.interop.model_adapter import check_in_support

# Negative logarithms of the minimum distance from a boundary: relative to the offset, and absolute.
# The float64 limits are conservative, so that the value and its gradient are accurate at them.
_FLOAT64_LIMITS, _FLOAT32_LIMITS = (30, 300), (15, 85)


def _get_bijection(spec: Constraint | Transform, path: KeyPath) -> Transform:
    try:
        return spec if isinstance(spec, Transform) else biject_to(spec)
    except NotImplementedError:
        raise ValueError(
            f"constraints{keystr(path)} is {spec}, onto which NumPyro has no "
            "bijection. Use a continuous constraint, or pass a transform."
        ) from None


def _map_leaves(function: Any, specs: PyTree, position: PyTree, path: KeyPath = ()) -> PyTree:
    """Apply `function(transform, leaf, path)` to each constrained leaf; dicts may omit others."""
    if specs is None:
        return position
    if isinstance(specs, Constraint | Transform):
        transform = _get_bijection(specs, path)
        return jax.tree.map_with_path(
            lambda rest, leaf: function(transform, leaf, path + rest) if is_numeric(leaf) else leaf,
            position,
        )
    if isinstance(specs, dict) and isinstance(position, dict):
        if unknown := sorted(specs.keys() - position.keys()):
            raise ValueError(f"constraints names {unknown}, but the position has {list(position)}.")
        specs = dict.fromkeys(position) | specs
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(specs)):
        raise TypeError(f"constraints must hold NumPyro constraints or transforms; got {specs!r}.")
    return jax.tree.map_with_path(
        lambda step, spec, child: _map_leaves(function, spec, child, path + step),
        specs,
        position,
        is_leaf=lambda node: node is not specs,
    )


def _constrain_position(position: PyTree, specs: PyTree, *args: PyTree) -> PyTree:
    return _map_leaves(lambda transform, leaf, _: transform(leaf), specs, position)


@dataclasses.dataclass(frozen=True)
class _UnconstrainedDensity:
    logdensity: LogDensity

    def __call__(self, position: PyTree, specs: PyTree, *args: PyTree) -> Array:
        log_dets = []

        def constrain_leaf(transform: Transform, leaf: Array, _: Any) -> Array:
            value = transform(leaf)
            log_dets.append(jnp.sum(transform.log_abs_det_jacobian(leaf, value)))
            return value

        return self.logdensity(_map_leaves(constrain_leaf, specs, position), *args) + sum(log_dets)


def build_constrained_model(logdensity: LogDensity) -> Model:
    """Build the model in unconstrained space. Its first data argument is the constraints."""
    density = _UnconstrainedDensity(logdensity)
    return Model(
        density, _constrain_position, clip=_clip_position, unconstrain=_unconstrain_initial_values
    )


def _unconstrain_initial_values(
    name: str, values: PyTree, batch_axes: int, specs: PyTree, *args: PyTree
) -> PyTree:
    """Map a position, or a batch of them, to unconstrained space. It must satisfy `specs`."""
    if batch_axes:
        validation.validate_particles(name, values)
    function, _ = trace_function(_invert_position, args=(specs, values, bool(batch_axes)))
    unconstrained, in_support = call_compiled(function)
    check_in_support(name, in_support)
    return unconstrained.tree


def _clip_position(position: PyTree, specs: PyTree, *args: PyTree) -> PyTree:
    return _map_leaves(
        lambda transform, leaf, _: clip_unconstrained(transform, leaf), specs, position
    )


def clip_unconstrained(transform: Transform, value: Array) -> Array:
    """Clip to the range in which the dtype resolves the distance to a support boundary."""
    while isinstance(transform, transforms.IndependentTransform):
        transform = transform.base_transform
    is_composed = isinstance(transform, transforms.ComposeTransform)
    first, *rest = transform.parts if is_composed else [transform]
    if not isinstance(first, ExpTransform | SigmoidTransform | transforms.StickBreakingTransform):
        return value
    if not all(isinstance(part, transforms.AffineTransform) for part in rest) or len(rest) > 1:
        return value
    # The distance from a boundary is about exp(−|value|), and is rounded relative to the offset.
    resolution, extent = _FLOAT64_LIMITS if value.dtype == jnp.float64 else _FLOAT32_LIMITS
    offset = rest[0].loc / rest[0].scale if rest else 0.0
    lower = jnp.maximum(jnp.log(jnp.abs(offset)) - resolution, -extent)
    upper = resolution - jnp.log(jnp.maximum(jnp.abs(offset + 1), 1))
    return jnp.clip(value, lower, extent if isinstance(first, ExpTransform) else upper)


def invert_transform(transform: Transform, value: Array) -> tuple[Array, Array]:
    """Return the preimage of `value`, and whether `value` is strictly inside the codomain."""
    unconstrained = transform.inv(value)
    in_support = jnp.all(transform.codomain(value)) & jnp.all(jnp.isfinite(unconstrained))
    # The inverse is infinite on every boundary except that of a simplex, where NumPyro clips it.
    if transform.codomain is simplex:
        in_support &= jnp.all(value > 0)
    return unconstrained, in_support


def _invert_position(
    specs: PyTree, position: PyTree, batched: bool
) -> tuple[PackedTree, dict[str, Array]]:
    in_support = {}

    def invert_leaf(transform: Transform, leaf: Array, path: Any) -> Array:
        if (event_dim := transform.codomain.event_dim) > jnp.ndim(leaf) - batched:
            raise ValueError(
                f"The constraint on position{keystr(path)} spans {event_dim} axes, "
                f"but that leaf has shape {jnp.shape(leaf)[batched:]}."
            )
        invert_one = functools.partial(invert_transform, transform)
        unconstrained, flags = (jax.vmap(invert_one) if batched else invert_one)(leaf * 1.0)
        in_support[keystr(path)] = jnp.all(flags)
        return unconstrained

    return pack(_map_leaves(invert_leaf, specs, position)), in_support
