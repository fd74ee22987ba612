"""The state from which a run continues."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.trees import Layout, PyTree
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.kernels.synchronous import EnsembleState, KernelParameters


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StateMetadata:
    has_postprocess_fn: bool  # whether the run had constraints, or a NumPyro or PyMC model
    key_impl: str  # the JAX generator that `ensemble.key_data` belongs to


class State(NamedTuple):
    """The particles after the last draw, the frozen tuning and the random stream."""

    layout: Layout
    metadata: StateMetadata
    ensemble: EnsembleState
    frame: AdaptedFrame
    parameters: KernelParameters
    autocorrelation_time: Array  # in iterations, as warm-up estimated it
    warmed_up: Array
    has_unbounded_scale: Array  # for each coordinate; see `WarmupSchedule`

    @property
    def particles(self) -> PyTree:
        """The particles in the coordinates that are sampled, batched on the leading axis."""
        return self.layout.unflatten(self.ensemble.point.untransformed.position.T)

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(self.ensemble.key_data, impl=self.metadata.key_impl)

    def widen(self) -> "State":
        """Return this state in float64. If that changes it, warm-up has to be repeated."""
        if self.layout == self.layout.widen():
            return self
        state = jax.tree.map(lambda v: v.astype(np.float64) if v.dtype == np.float32 else v, self)
        return state._replace(layout=self.layout.widen(), warmed_up=np.False_)

    def shard(self, sharding: ParticleSharding) -> "State":
        """Return this state with the particles split over the devices, and all else replicated."""
        point, multiplier = self.ensemble.point, self.parameters.step_size_multiplier
        sharding.check_divisible(len(multiplier))
        point, multiplier = sharding.split((point, multiplier))
        return self._replace(
            ensemble=EnsembleState(point, *sharding.replicate(self.ensemble[1:])),
            frame=sharding.replicate(self.frame),
            parameters=self.parameters._replace(step_size_multiplier=multiplier),
        )
