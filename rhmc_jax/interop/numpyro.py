"""A NumPyro model as a log density of its unconstrained latent sites."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions, handlers
from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution, biject_to
from numpyro.infer import init_to_feasible
from numpyro.infer.util import constrain_fn, potential_energy
from numpyro.primitives import Messenger
from numpyro.util import _validate_model

from rhmc_jax.core.conversion import convert_array, is_foreign_array, is_table
from rhmc_jax.core.density import Labels, Model
from rhmc_jax.core.jax_internals import bypass_conversion_cache
from rhmc_jax.core.trees import PyTree, is_numeric
from rhmc_jax.interop import model_adapter
from rhmc_jax.interop.constraints import clip_unconstrained, invert_transform
from rhmc_jax.interop.model_adapter import ModelAdapter, Values
from rhmc_jax.interop.numpyro_validation import Site, find_violations

_IMPUTED_SUFFIX = "_unobserved"  # NumPyro's suffix for the site that `obs_mask` adds
_LOG_RADIUS_SD = 0.25  # permits large steps, and keeps the radius away from the singularity at 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A value that is not traced, because it may set a shape or select a branch."""

    value: Any


class _ObservationConverter(Messenger):
    """Converts observations that are not arguments of the model."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["value"] = convert_array(f"obs of site {msg['name']!r}", msg["value"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ModelCall:
    """A model with its arguments: a pytree whose only leaves are the data."""

    model: _Static
    arguments: PyTree

    @classmethod
    def build(
        cls, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Values
    ) -> "_ModelCall":
        def convert_leaf(name: str, path: Any, leaf: Any) -> Any:
            if not is_table(leaf):
                leaf = convert_array(name + jax.tree_util.keystr(path), leaf)
            is_data = is_numeric(leaf) and not isinstance(leaf, int | np.integer)
            return leaf if is_data else _Static(leaf)

        arguments = (
            jax.tree.map_with_path(functools.partial(convert_leaf, name), values)
            for name, values in [("model_args", args), ("model_kwargs", kwargs)]
        )
        return cls(_Static(model), tuple(arguments))

    def __call__(self) -> None:
        args, kwargs = jax.tree.map(
            lambda leaf: leaf.value if isinstance(leaf, _Static) else leaf,
            self.arguments,
            is_leaf=lambda node: isinstance(node, _Static),
        )
        with _ObservationConverter():
            self.model.value(*args, **kwargs)

    @property
    def seeded(self) -> Callable[[], None]:
        # All latent sites are substituted, so the seed only initializes `param` sites.
        return handlers.seed(self.__call__, 0)


def build_adapter(model: Any, args: tuple, kwargs: Values, labels: Labels) -> ModelAdapter:
    """Adapt `model(*args, **kwargs)`. `labels` overrides the axis names inferred from plates."""
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
    # Tracing the data avoids recompilation for new values. The fallback closes over the data, for
    # models that need concrete values (np.unique). It comes first for foreign arrays, so that the
    # model receives a Series with its index and methods, as it does under NumPyro.
    candidates = [(model, args, kwargs), (functools.partial(model, *args, **kwargs), (), {})]
    if any(map(is_foreign_array, jax.tree.leaves((args, kwargs)))):
        candidates.reverse()
    try:
        return _adapt_call(_ModelCall.build(*candidates[0]), labels)
    except (TypeError, ValueError, AttributeError, LookupError):  # a model error is raised again
        return _adapt_call(_ModelCall.build(*candidates[1]), labels)


def _adapt_call(call: _ModelCall, labels: Labels) -> ModelAdapter:
    with bypass_conversion_cache():
        position, dims, functions = jax.eval_shape(lambda call: _inspect_sites(call), call).value
    labels = Labels(dims | labels.dims, labels.coords)
    model = Model(
        functions.logdensity, functions.constrain, labels, functions.clip, functions.validate
    )
    return ModelAdapter(model, (call,), position, functions.unconstrain, functions.angle_names)


@dataclasses.dataclass(frozen=True)
class _ModelFunctions:
    """The functions of a `Model`. They make two improper NumPyro constructs proper.

    Attributes:
        angle_names: the sites of `CircularReparam`, whose density is periodic on the real line.
            Each is sampled as the direction of a point near the unit circle, which avoids a
            discontinuity at ±π.
        imputed_names: the sites that `obs_mask` adds. Their entries at observed indices have no
            density and are unused, so they get an independent standard normal density.
    """

    angle_names: tuple[str, ...]
    imputed_names: tuple[str, ...]

    def _convert_angles(self, position: Values) -> Values:
        points = {name: position[name] for name in self.angle_names}
        return position | {k: jnp.arctan2(v[..., 1], v[..., 0]) for k, v in points.items()}

    def _trace_sites(self, position: Values, call: _ModelCall) -> dict[str, Site]:
        with handlers.trace() as sites:
            constrain_fn(call.seeded, (), {}, self._convert_angles(position))
        return sites

    def logdensity(self, position: Values, call: _ModelCall) -> Array:
        with handlers.trace() as sites:
            total = -potential_energy(call.seeded, (), {}, self._convert_angles(position))
        for name in self.angle_names:
            log_radius = jnp.log(jnp.sum(position[name] ** 2, axis=-1)) / 2
            total -= jnp.sum((log_radius / _LOG_RADIUS_SD) ** 2 / 2 + 2 * log_radius)
        for name in self.imputed_names:
            event_axes = range(-_get_bijection(sites[name]).domain.event_dim, 0)
            squares = jnp.sum(position[name] ** 2, axis=tuple(event_axes))
            total -= jnp.sum(jnp.where(_get_mask(sites[name]["fn"]), 0, squares)) / 2
        return total

    def constrain(self, position: Values, call: _ModelCall) -> Values:
        position = self._convert_angles(position)
        values = constrain_fn(call.seeded, (), {}, position, return_deterministic=True)
        for name in self.imputed_names:  # replace the unused entries with the observations
            merged = values[name.removesuffix(_IMPUTED_SUFFIX)]
            values[name] = jnp.reshape(merged, values[name].shape)
        return values

    def clip(self, position: Values, call: _ModelCall) -> Values:
        sites = self._trace_sites(position, call)
        return {k: clip_unconstrained(_get_bijection(sites[k]), v) for k, v in position.items()}

    def validate(self, position: Values, call: _ModelCall) -> dict[str, Array]:
        return find_violations(self._trace_sites(position, call))

    def unconstrain(self, values: Values, default: Values, call: _ModelCall) -> tuple[Values, ...]:
        sites, position, in_support = _trace_model(call, values), dict(default), {}
        for name, value in values.items():
            position[name], in_support[name] = invert_transform(_get_bijection(sites[name]), value)
            if name in self.angle_names:
                position[name] = model_adapter.embed_angle(value)
        return position, in_support


def _get_bijection(site: Site) -> distributions.transforms.Transform:
    return biject_to(site["fn"].support)


def _get_mask(distribution: Distribution) -> Array | bool:
    """Return which batch entries contribute to the log density."""
    if not isinstance(distribution, MaskedDistribution | ExpandedDistribution):
        return True
    return _get_mask(distribution.base_dist) & getattr(distribution, "_mask", True)


def _trace_model(call: _ModelCall, values: Values) -> dict[str, Site]:
    """Trace the model. Latent sites absent from `values` are at the unconstrained origin."""

    def get_value(site: Site) -> Any:
        return values[site["name"]] if site["name"] in values else init_to_feasible(site)

    return handlers.trace(handlers.substitute(call.seeded, substitute_fn=get_value)).get_trace()


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _inspect_sites(call: _ModelCall) -> _Static:
    """Return the default position, the plates' axis names and the `_ModelFunctions` of a model."""
    sites = _trace_model(call, {})
    latent = {name: site for name, site in sites.items() if _is_latent(site)}
    discrete = [name for name, site in latent.items() if site["fn"].support.is_discrete]
    model_adapter.check_no_discrete_sites(discrete)
    position, dims = {}, {}
    for name, site in sites.items():
        _check_site(site)
        if site["type"] == "sample":  # raises if a parameter has a type that JAX rejects
            site["fn"].log_prob(site["value"])
        if name in latent:
            position[name] = np.zeros(_get_bijection(site).inverse_shape(jnp.shape(site["value"])))
        if (name in latent or site["type"] == "deterministic") and (axes := _infer_dims(site)):
            dims[name] = axes
    _validate_model(sites)  # warns of a missing plate

    def find_sites(suffix: str, sibling_suffix: str) -> tuple[str, ...]:
        names = (name for name in latent if name.endswith(suffix))
        return tuple(name for name in names if name.removesuffix(suffix) + sibling_suffix in sites)

    angle_names = find_sites("_unwrapped", "_factor")
    for name in angle_names:
        position[name] = np.stack([position[name] + 1, position[name]], axis=-1)
    functions = _ModelFunctions(angle_names, find_sites(_IMPUTED_SUFFIX, "_observed"))
    return _Static((position, dims, functions))


def _check_site(site: Site) -> None:
    name = site["name"]
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"The plate {name!r} subsamples, and exact sampling requires all the data. Remove its "
            "subsample_size."
        )
    if _is_latent(site) and isinstance(site["fn"], distributions.Delta):
        raise ValueError(f"The site {name!r} has no density: use numpyro.deterministic for it.")


def _infer_dims(site: Site) -> list[str]:
    """Return a name for each axis of the site's value, or [] if its plates do not match."""
    plates, shape = site["cond_indep_stack"], getattr(site["value"], "shape", ())
    # A deterministic site has no `event_dim`, so try each possible value.
    event_dims = [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape))
    for event_dim in event_dims:
        axes = {len(shape) - event_dim + plate.dim: plate for plate in plates}
        if axes and all(axis >= 0 and shape[axis] == plate.size for axis, plate in axes.items()):
            return [
                axes[axis].name if axis in axes else f"{site['name']}_dim_{axis}"
                for axis in range(len(shape))
            ]
    return []
