"""A PyMC model as a log density of its unconstrained variables, through PyTensor's JAX backend.

`pymc.sampling.jax` is avoided because importing it rewrites XLA_FLAGS.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from jax import Array
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable, mode
from pytensor.graph import FunctionGraph, clone_replace, graph_inputs
from pytensor.tensor.random.type import RandomType

from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.density import Labels, Model
from rhmc_jax.interop.model_adapter import ModelAdapter, Values, check_no_discrete_sites

# On import PyTensor sets jax_enable_x64 from its own floatX. Keep the user's setting.
with mock.patch.object(jax.config, "update"):
    from pytensor.link.jax.dispatch import jax_funcify


def build_adapter(model: pm.Model | None) -> ModelAdapter:
    if not isinstance(model, pm.Model | None):
        raise TypeError(f"model must be a pm.Model; got {type(model).__name__}.")
    model = pm.modelcontext(model)
    value_vars = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
    discrete = model.discrete_value_vars
    check_no_discrete_sites([name for name, var in value_vars.items() if var in discrete])
    functions = _convert_model(model, _compute_fingerprint(model))
    coords, dims = coords_and_dims_for_inferencedata(model)
    point = model.initial_point(random_seed=0)
    # PyMC's initial point can lie on a boundary, as the equal entries of an ordered vector do.
    position = {k: np.nan_to_num(point[v.name], posinf=0, neginf=0) for k, v in value_vars.items()}
    adapted_model = Model(functions.logdensity, functions.postprocess, Labels(dims, coords))
    return ModelAdapter(adapted_model, (), position, functions.unconstrain)


def _compute_fingerprint(model: pm.Model) -> Hashable:
    """Return a cache key that covers the mutable parts of `model`, including its data."""
    variables = (*model.basic_RVs, *model.deterministics, *model.potentials)
    values = tuple(model.rvs_to_values.values())
    constants = _freeze_data([*variables, *values]).values()
    data = tuple(constant.signature() for constant in constants)
    return variables, values, data, model.check_bounds


def _freeze_data(outputs: list[Any]) -> dict[Any, Any]:
    """Map shared data and dimension lengths to constants, because JAX requires static shapes."""
    return {
        variable: pt.constant(variable.get_value())
        for variable in graph_inputs(outputs)
        if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)
    }


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        # PyTensor always requests 64-bit dtypes; JAX uses the enabled precision, as intended.
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        warnings.filterwarnings("ignore", "Skipping .* as JAX tracing would remove it")
        yield


def _drop_zero_sum_checks(graph: FunctionGraph) -> None:
    """Remove ZeroSumNormal's redundant check, whose tolerance of 1e-9 fails in float32."""
    for node in graph.toposort():
        if isinstance(node.op, CheckParameterValue) and "zerosum" in node.op.msg:
            graph.replace(node.outputs[0], node.inputs[0])


def _convert_to_jax(model: pm.Model, inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    outputs = clone_replace(outputs, _freeze_data(outputs), rebuild_strict=False)
    if any(isinstance(variable.type, RandomType) for variable in graph_inputs(outputs)):
        raise ValueError(
            "The model's density or a deterministic is random, as with pm.Minibatch or "
            "pm.Simulator. Exact sampling requires all the data and an explicit likelihood."
        )
    graph = FunctionGraph(inputs, outputs, clone=True)
    _drop_zero_sum_checks(graph)
    # As in PyMC's own samplers, invalid parameters have zero density.
    to_ninf, remove = "local_check_parameter_to_ninf_switch", "local_remove_check_parameter"
    mode.JAX.including(to_ninf if model.check_bounds else remove).optimizer.rewrite(graph)

    @functools.cache  # the graph's constants are converted at the precision that is enabled
    def convert_graph(x64: bool) -> Callable[..., Any]:
        with jax.ensure_compile_time_eval():
            return jax_funcify(graph)

    return _suppress_warnings()(lambda *values: convert_graph(is_x64_enabled())(*values))


@dataclasses.dataclass(frozen=True, eq=False)
class _ModelFunctions:
    """JAX functions of one model with one set of data."""

    model: pm.Model
    latent_names: list[str]
    output_names: list[str]
    logp: Callable[..., Any]
    constrain: Callable[..., Any]

    def _order_inputs(self, position: Values) -> list[Array]:
        return [position[name] for name in self.latent_names]

    def logdensity(self, position: Values) -> Array:
        return self.logp(*self._order_inputs(position))[0]

    def postprocess(self, position: Values) -> Values:
        values = map(jnp.asarray, self.constrain(*self._order_inputs(position)))
        return dict(zip(self.output_names, values, strict=True))

    def unconstrain(self, constrained: Values, default: Values) -> tuple[Values, Values]:
        position = dict(default)
        # In the model's order, because a variable's bounds may depend on earlier ones.
        for name in filter(constrained.__contains__, self.latent_names):
            forward = self._build_forward_transform(name)
            (position[name],) = forward(constrained[name], *self._order_inputs(position))
        round_trip = self.postprocess(position)
        return position, {
            name: jnp.all(jnp.isfinite(position[name]))
            & (jnp.max(jnp.abs(round_trip[name] - value)) <= 1e-3 * (1 + jnp.max(jnp.abs(value))))
            for name, value in constrained.items()
        }

    def _build_forward_transform(self, name: str) -> Callable[..., Any]:
        rv = self.model[name]
        value, transform = rv.type(), self.model.rvs_to_transforms[rv]
        output = value.copy() if transform is None else transform.forward(value, *rv.owner.inputs)
        outputs = self.model.replace_rvs_by_values([output])
        return _convert_to_jax(self.model, [value, *self.model.value_vars], outputs)


@functools.lru_cache(maxsize=8)  # so that a repeated or resumed call does not recompile
def _convert_model(model: pm.Model, fingerprint: Hashable) -> _ModelFunctions:
    outputs = [*model.free_RVs, *model.deterministics]
    return _ModelFunctions(
        model,
        latent_names=[rv.name for rv in model.free_RVs],
        output_names=[variable.name for variable in outputs],
        logp=_convert_to_jax(model, model.value_vars, [model.logp()]),
        constrain=_convert_to_jax(model, model.value_vars, model.replace_rvs_by_values(outputs)),
    )
