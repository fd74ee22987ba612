"""BlackJAX's LAPS (Robnik and Seljak), with the defaults of `blackjax.adaptation.laps.laps`.

That function accepts no initial positions, recompiles on every call and returns no tuned kernel.
This module therefore calls its kernels and adaptation rules, then samples with the adjusted kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from blackjax.adaptation import laps as adjusted
from blackjax.adaptation import laps_burn_in as unadjusted
from blackjax.mcmc import adjusted_mclmc, integrators
from blackjax.mcmc.hmc import HMCState

from benchmarks.race.samplers.loop import EnsembleSampler, Observer, StepResult, bind_logdensity
from benchmarks.targets import Target

_PHASE_GRADIENTS = 500  # Its authors' limit per phase on Inference Gym targets.
_STEPS_PER_SAMPLE = 15


class _PhaseState(NamedTuple):
    chain_states: Any
    adaptation_state: Any
    iteration: Any = 0
    is_running: Any = True


def _run_adaptation_phase(
    key: jax.Array,
    chain_states: Any,
    kernel: Callable[..., Any],
    adaptation: Any,
    max_iterations: int,
    observe: Callable[[jax.Array], None],
) -> _PhaseState:
    """Ensemble chain adaptation; only the first phase's rule can stop early."""
    should_continue = getattr(adaptation, "while_cond", lambda *_: True)

    def run_iteration(phase: _PhaseState) -> _PhaseState:
        keys = jax.random.split(
            jax.random.fold_in(key, phase.iteration), len(chain_states.position) + 1
        )
        new_states, info = jax.vmap(kernel, (0, 0, None))(
            keys[1:], phase.chain_states, phase.adaptation_state
        )
        statistics = jax.vmap(adaptation.summary_statistics_fn, (0, 0, None))(
            new_states, info, keys[0]
        )
        adaptation_state, log = adaptation.update(
            phase.adaptation_state, jax.tree.map(lambda s: s.mean(0), statistics)
        )
        observe(new_states.position)
        return _PhaseState(
            new_states, adaptation_state, phase.iteration + 1, should_continue(log, phase.iteration)
        )

    initial_phase = _PhaseState(chain_states, adaptation.initial_state)
    return jax.lax.while_loop(
        lambda p: p.is_running & (p.iteration < max_iterations), run_iteration, initial_phase
    )


def _run_burn_in(
    logdensity: Any, key: jax.Array, initial_positions: jax.Array, observe: Observer
) -> _PhaseState:
    values, position_gradients = jax.vmap(jax.value_and_grad(logdensity))(initial_positions)
    signs = jnp.where(jnp.mean(-initial_positions * position_gradients, 0) < 1, -1, 1)
    velocities = (
        signs * position_gradients / jnp.linalg.norm(position_gradients, axis=1, keepdims=True)
    )
    chain_states = integrators.IntegratorState(
        initial_positions, velocities, values, position_gradients
    )
    dim = initial_positions.shape[1]
    adaptation = unadjusted.Adaptation(
        dim,
        microcanonical=True,
        alpha=1.9,
        bias_type=3,
        save_num=_PHASE_GRADIENTS // 5,
        observables_for_bias=jnp.square,
    )
    kernel = unadjusted.build_kernel(logdensity, dim)
    return _run_adaptation_phase(
        key, chain_states, kernel, adaptation, _PHASE_GRADIENTS, lambda x: observe(1, x)
    )


def build_laps(target: Target) -> EnsembleSampler:
    logdensity, is_high_dimensional = bind_logdensity(target), target.dim > 200
    scheme = (
        integrators.omelyan_coefficients
        if is_high_dimensional
        else integrators.mclachlan_coefficients
    )
    gradients = _STEPS_PER_SAMPLE * (len(scheme) // 2)
    adjusted_kernel = adjusted_mclmc.build_kernel(
        integrator=integrators.generate_isokinetic_integrator(scheme)
    )

    def apply_adjusted_kernel(
        key: jax.Array, chain_state: Any, step_size: jax.Array, variances: jax.Array
    ) -> Any:
        return adjusted_kernel(
            rng_key=key,
            state=chain_state,
            logdensity_fn=logdensity,
            step_size=step_size,
            integration_steps_params=(_STEPS_PER_SAMPLE,),
            inverse_mass_matrix=variances,
            L_proposal_factor=1.25,
        )

    def warm_up(key: jax.Array, initial_positions: jax.Array, observe: Observer) -> Any:
        first_key, second_key = jax.random.split(key)
        burn_in_phase = _run_burn_in(logdensity, first_key, initial_positions, observe)
        variances = burn_in_phase.adaptation_state.inverse_mass_matrix
        iteration_count = _PHASE_GRADIENTS // gradients
        scaled_state = burn_in_phase.adaptation_state._replace(
            step_size=burn_in_phase.adaptation_state.step_size / variances.mean() ** 0.5
        )
        adjusted_phase = _run_adaptation_phase(
            second_key,
            HMCState(
                burn_in_phase.chain_states.position,
                burn_in_phase.chain_states.logdensity,
                burn_in_phase.chain_states.logdensity_grad,
            ),
            lambda key, chain_state, adaptation_state: apply_adjusted_kernel(
                key, chain_state, adaptation_state.step_size, variances
            ),
            adjusted.Adaptation(
                scaled_state,
                iteration_count // 2,
                _STEPS_PER_SAMPLE,
                0.9 if is_high_dimensional else 0.7,
            ),
            iteration_count,
            lambda x: observe(gradients, x),
        )
        return adjusted_phase.chain_states, (adjusted_phase.adaptation_state.step_size, variances)

    def take_step(key: jax.Array, state: Any) -> StepResult:
        chain_states, metric = state
        keys = jax.random.split(key, len(chain_states.position))
        chain_states, _ = jax.vmap(apply_adjusted_kernel, (0, 0, None, None))(
            keys, chain_states, *metric
        )
        return StepResult((chain_states, metric), chain_states.position, gradients)

    return EnsembleSampler(warm_up, take_step, cpu_chain_count=256)
