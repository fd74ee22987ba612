"""BlackJAX's ChEES (Hoffman, Radul and Sountsov, 2021) and MEADS (Hoffman and Sountsov, 2022)."""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import optax
from blackjax.mcmc.dynamic_hmc import halton_sequence
from blackjax.mcmc.hmc import HMCState

from benchmarks.race.samplers.loop import (
    WARMUP_STEP_COUNT,
    EnsembleSampler,
    Observer,
    StepResult,
    bind_logdensity,
)
from benchmarks.targets import Target


def step_chains(algorithm: Any, key: jax.Array, states: Any) -> Any:
    return jax.vmap(algorithm.step)(jax.random.split(key, len(states.position)), states)[0]


def build_chees(target: Target) -> EnsembleSampler:
    logdensity = bind_logdensity(target)

    def warm_up(key: jax.Array, initial_positions: jax.Array, observe: Observer) -> Any:
        adaptation = blackjax.chees_adaptation(
            logdensity,
            len(initial_positions),
            mass_matrix_estimation="diagonal",
            adaptation_info_fn=lambda states, info, _: observe(
                info.num_integration_steps.max(), states.position
            ),
        )
        optimizer = optax.adam(0.25, b1=0, b2=0.95)
        (states, parameters), _ = adaptation.run(
            key, initial_positions, 0.1, optimizer, WARMUP_STEP_COUNT
        )
        return {
            "chains": HMCState(states.position, states.logdensity, states.logdensity_grad),
            "metric": (parameters["step_size"], parameters["inverse_mass_matrix"]),
            "max_step_count": parameters["integration_steps_params"][0],
            "iteration": jnp.int32(WARMUP_STEP_COUNT),
        }

    def take_step(key: jax.Array, state: Any) -> StepResult:
        # ChEES's jitter, computed once for all chains to avoid a masked loop.
        step_count = jnp.ceil(
            halton_sequence(state["iteration"], 24) * state["max_step_count"]
        ).astype(int)
        chain_states = step_chains(
            blackjax.hmc(logdensity, *state["metric"], step_count), key, state["chains"]
        )
        new_state = {**state, "chains": chain_states, "iteration": state["iteration"] + 1}
        return StepResult(new_state, chain_states.position, step_count)

    return EnsembleSampler(warm_up, take_step, cpu_chain_count=32)


def build_meads(target: Target) -> EnsembleSampler:
    logdensity = bind_logdensity(target)

    def warm_up(key: jax.Array, initial_positions: jax.Array, observe: Observer) -> Any:
        adaptation = blackjax.meads_adaptation(
            logdensity,
            len(initial_positions),
            adaptation_info_fn=lambda states, *_: observe(1, states.position),
        )
        # Twice the default, since an iteration is a single gradient.
        return adaptation.run(key, initial_positions, 2 * WARMUP_STEP_COUNT)[0]

    def take_step(key: jax.Array, state: Any) -> StepResult:
        chain_states = step_chains(blackjax.ghmc(logdensity, **state.parameters), key, state.state)
        return StepResult(state._replace(state=chain_states), chain_states.position, 1)

    return EnsembleSampler(warm_up, take_step, cpu_chain_count=64)
