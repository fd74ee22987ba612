"""`sample_numpyro` and `sample_pymc`. Neither library is imported until it is used."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.api.result import Result
from rhmc_jax.api.sample import resume, sample
from rhmc_jax.core import validation
from rhmc_jax.core.conversion import convert_position
from rhmc_jax.core.density import Labels
from rhmc_jax.core.tracing import call_compiled, trace_function
from rhmc_jax.core.trees import Layout
from rhmc_jax.interop.model_adapter import ModelAdapter, Values, check_in_support, embed_angle
from rhmc_jax.sampling.state import State


def sample_numpyro(
    key: Array | State,
    model: Callable[..., Any],
    *model_args: Any,
    model_kwargs: Values | None = None,
    dims: dict[str, list[str]] | None = None,
    coords: Values | None = None,
    **options: Any,
) -> Result:
    """Sample a NumPyro model; results are constrained, and include its deterministic sites.

    Args:
        key: a JAX random key, or a `result.state` to resume from.
        model: called as `model(*model_args, **model_kwargs)`.
        model_args: positional arguments of `model`. New arrays and floats of the same shapes do
            not recompile. Python integers are static, so they may be plate sizes.
        model_kwargs: keyword arguments of `model`, treated in the same way.
        dims: axis names by site, which override the names of the plates.
        coords: labels along the named axes.
        options: those of `sample`, or of `resume`. `init` is a dict of constrained values for any
            of the latent sites, and `particles` a batch of values for all of them.
    """
    from rhmc_jax.interop.numpyro import build_adapter

    adapter = build_adapter(model, model_args, model_kwargs or {}, Labels(dims or {}, coords or {}))
    return _sample_model(key, adapter, **options)


def sample_pymc(key: Array | State, model: Any = None, **options: Any) -> Result:
    """Sample a PyMC model; results are constrained, and include its deterministics.

    Args:
        key: a JAX random key, or a `result.state` to resume from.
        model: a `pm.Model` with its current data; by default that of the enclosing `with`.
        options: as for `sample_numpyro`.
    """
    from rhmc_jax.interop.pymc import build_adapter

    return _sample_model(key, build_adapter(model), **options)


def _sample_model(key: Array | State, adapter: ModelAdapter, **options: Any) -> Result:
    init, particles = options.pop("init", None), options.pop("particles", None)
    if not adapter.default_position:
        raise ValueError("The model has no latent variables to sample.")
    if conflicting := sorted(options.keys() & {"args", "constraints"}):
        raise ValueError(f"The model defines its own constraints and data: omit {conflicting}.")
    if isinstance(key, State):
        if init is not None or particles is not None:
            raise ValueError("A State contains its own particles: omit init and particles.")
        return _resume_model(key, adapter, **options)
    unconstrain = functools.partial(_unconstrain_initial_values, adapter)
    model = dataclasses.replace(adapter.model, unconstrain=unconstrain)
    if init is None and particles is None:
        init = {}
    return sample(key, model, init, particles=particles, args=adapter.args, **options)


def _resume_model(state: State, adapter: ModelAdapter, **options: Any) -> Result:
    saved, expected = state.layout.list_names(), Layout.infer(adapter.default_position).list_names()
    if saved == expected:
        return resume(adapter.model, state, args=adapter.args, **options)
    # Older checkpoints store an angle as one coordinate. Reuse their particles and repeat warm-up.
    particles = state.particles
    if isinstance(particles, dict):
        particles |= {k: embed_angle(v) for k, v in particles.items() if k in adapter.angle_names}
    if Layout.infer(particles, batch_axes=1).list_names() != expected:
        raise ValueError(
            "The state belongs to another model: only one of the two has "
            f"{sorted(set(saved) ^ set(expected))[:5]}. Pass a random key to start a new run."
        )
    key = jax.random.fold_in(state.key, state.ensemble.iteration)
    return sample(key, adapter.model, particles=particles, args=adapter.args, **options)


def _unconstrain_initial_values(
    adapter: ModelAdapter, name: str, values: Any, batch_axes: int, *args: Any
) -> Values:
    """Validate the argument `name`, "init" or "particles", and map it to unconstrained space."""
    if not isinstance(values, dict):
        raise TypeError(f"{name} must be a dict of values by name; got {type(values).__name__}.")
    default, latent = convert_position(name, adapter.default_position), adapter.default_position
    if not values and not batch_axes:
        return default
    assert adapter.model.postprocess_fn is not None
    _, outputs = trace_function(adapter.model.postprocess_fn, args=(default, *args))
    if unknown := sorted(values.keys() - outputs.keys()):
        raise ValueError(f"{name} names {unknown}, but the model samples {list(latent)}.")
    if batch_axes and (missing := sorted(latent.keys() - values.keys())):
        raise ValueError(f"{name} lacks {missing}: it must contain every latent variable.")
    # Deterministic sites are dropped, so that earlier draws are valid initial values.
    values = {k: jnp.asarray(values[k], jnp.result_type(latent[k])) for k in latent if k in values}
    for variable, value in values.items():
        if value.shape[batch_axes:] != outputs[variable].shape:
            raise ValueError(
                f"{name}[{variable!r}] has shape {value.shape}, but one value of that variable "
                f"has shape {outputs[variable].shape}."
            )
    unconstrain = adapter.unconstrain
    if batch_axes:
        validation.validate_particles(name, values)
        unconstrain = functools.partial(_unconstrain_batch, adapter)
    with jax.default_matmul_precision("highest"):
        function, _ = trace_function(unconstrain, values, args=(default, *args))
    position, in_support = call_compiled(function, values)
    check_in_support(name, {f"[{variable!r}]": flags for variable, flags in in_support.items()})
    return position


def _unconstrain_batch(adapter: ModelAdapter, batch: Values, *args: Any) -> tuple[Values, Values]:
    return jax.vmap(lambda values: adapter.unconstrain(values, *args))(batch)
