"""NumPyro's NUTS, which uses one kernel for both adaptation and sampling."""

from typing import Any

import jax
from numpyro.infer import NUTS

from benchmarks.race.samplers.loop import (
    WARMUP_STEP_COUNT,
    IndependentChainSampler,
    StepResult,
    bind_logdensity,
)
from benchmarks.targets import Target


def _build_nuts(target: Target, dense_mass: bool) -> IndependentChainSampler:
    logdensity = bind_logdensity(target)
    kernel = NUTS(potential_fn=lambda x: -logdensity(x), dense_mass=dense_mass)

    def take_step(_: jax.Array, state: Any) -> StepResult:
        state = kernel.sample(state, (), {})  # The state carries its own key.
        return StepResult(state, state.z, state.num_steps)

    return IndependentChainSampler(
        lambda key, x: kernel.init(key, WARMUP_STEP_COUNT, x), take_step, WARMUP_STEP_COUNT
    )


def build_diagonal(target: Target) -> IndependentChainSampler:
    return _build_nuts(target, dense_mass=False)


def build_dense(target: Target) -> IndependentChainSampler:
    return _build_nuts(target, dense_mass=True)
