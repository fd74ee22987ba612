"""The compiled sampling loop shared by all JAX baselines, so that their overhead is equal."""

import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from benchmarks.race.samplers import (
    NUTS_CPU_CHAIN_COUNT,
    Chunk,
    IterationCallback,
    Sampler,
    compute_chunk_length,
    is_cpu_backend,
    wait_for_draws,
)
from benchmarks.targets import Target

WARMUP_STEP_COUNT = 1000  # The default of both BlackJAX and NumPyro.
# Called under tracing with an iteration's gradient count and positions.
Observer = Callable[[Any, jax.Array], None]


class StepResult(NamedTuple):
    state: Any
    position: jax.Array
    gradients: Any


def bind_logdensity(target: Target) -> Callable[[jax.Array], jax.Array]:
    return lambda x: target.logdensity(x, *map(jnp.asarray, target.args))


def _run_steps(
    take_step: Callable[[jax.Array, Any], StepResult], key: jax.Array, state: Any, length: jax.Array
) -> StepResult:
    """Take `length` steps. `length` is traced, so all chunks share one compilation."""

    def record_step(index: jax.Array, carry: StepResult) -> StepResult:
        step_result = take_step(jax.random.fold_in(key, index), carry.state)
        trace = jax.lax.dynamic_update_index_in_dim(carry.position, step_result.position, index, 0)
        return StepResult(step_result.state, trace, carry.gradients + step_result.gradients)

    shape = jax.eval_shape(take_step, key, state).position
    capacity = int(np.clip((2**20 if is_cpu_backend() else 2**24) // shape.size, 8, 1024))
    draw_buffer = jnp.zeros((capacity, *shape.shape), shape.dtype)
    return jax.lax.fori_loop(0, length, record_step, StepResult(state, draw_buffer, 0))


def _stream_chunks(
    advance_chains: Callable[[np.ndarray, Any, np.ndarray], StepResult], key: jax.Array, state: Any
) -> Generator[Chunk, None, None]:
    """Yield chunks from `advance_chains(seed, state, length)`, shaped chains × capacity × dim."""
    rng, draw_count, capacity = np.random.default_rng(np.asarray(jax.random.key_data(key))), 0, 8
    while True:
        length = min(compute_chunk_length(draw_count), capacity)
        result = advance_chains(
            rng.integers(2**31, size=(), dtype=np.int32), state, np.array(length, np.int32)
        )
        trace = wait_for_draws(result.position)
        yield Chunk(trace, length, float(np.asarray(result.gradients).mean()))
        state, draw_count, capacity = result.state, draw_count + length, trace.shape[1]


class IndependentChainSampler(Sampler):
    """Chains that adapt independently: one per device on a CPU, and vectorized elsewhere.

    Args:
        init_chain: Maps `(key, position)` to one chain's state.
        take_step: Maps `(key, state)` to one chain's `StepResult`.
        discard_count: Number of warm-up steps to discard after `init_chain`.
    """

    def __init__(
        self,
        init_chain: Callable[..., Any],
        take_step: Callable[..., StepResult],
        discard_count: int,
    ) -> None:
        self.chain_count = NUTS_CPU_CHAIN_COUNT if is_cpu_backend() else 1024
        self._discard_count = discard_count
        # Caches the trace, which `eval_shape` and the loop both need.
        take_step = jax.jit(take_step)

        def map_over_chains(function: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
            if is_cpu_backend():
                return jax.pmap(function, "chain", in_axes=in_axes)
            return jax.jit(jax.vmap(function, in_axes, axis_name="chain"))

        def derive_chain_key(seed: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.key(seed), jax.lax.axis_index("chain"))

        self._init_chains = map_over_chains(
            lambda seed, x: init_chain(derive_chain_key(seed), x), (None, 0)
        )
        self._advance_chains = map_over_chains(
            lambda seed, state, length: _run_steps(
                take_step, derive_chain_key(seed), state, length
            ),
            (None, 0, None),
        )

    def generate_chunks(
        self, key: Any, initial_positions: np.ndarray
    ) -> Generator[Chunk, None, None]:
        seed = np.array(np.asarray(jax.random.key_data(key))[-1], np.int32)
        # Block, or warm-up would overlap the sampling loop's compilation and not be timed.
        state = jax.block_until_ready(self._init_chains(seed, initial_positions))
        if self._discard_count:
            state = self._advance_chains(seed, state, np.array(self._discard_count, np.int32)).state
        yield from _stream_chunks(self._advance_chains, key, state)


class EnsembleSampler(Sampler):
    """Chains that adapt jointly.

    Args:
        warm_up: Maps `(key, initial_positions, observe)` to the state of all chains.
        take_step: Maps `(key, state)` to the `StepResult` of all chains.
        cpu_chain_count: Default number of chains on a CPU.
    """

    def __init__(
        self,
        warm_up: Callable[..., Any],
        take_step: Callable[..., StepResult],
        cpu_chain_count: int,
    ) -> None:
        self.chain_count = cpu_chain_count if is_cpu_backend() else 4096
        self._should_stop: IterationCallback | None = None
        take_step = jax.jit(take_step)

        def advance_chains(seed: jax.Array, state: Any, length: jax.Array) -> StepResult:
            return _run_steps(take_step, jax.random.key(seed), state, length)

        self._warm_up = jax.jit(functools.partial(warm_up, observe=lambda *_: None))
        self._observed_warm_up = jax.jit(
            functools.partial(warm_up, observe=self._observe_iteration)
        )
        self._compiled_advance = jax.jit(advance_chains)

    def generate_chunks(
        self, key: Any, initial_positions: np.ndarray
    ) -> Generator[Chunk, None, None]:
        state = jax.block_until_ready(self._warm_up(key, initial_positions))
        yield from _stream_chunks(self._advance_chains, key, state)

    def run_with_callback(
        self, key: Any, initial_positions: np.ndarray, should_stop: IterationCallback
    ) -> None:
        self._should_stop = should_stop
        try:
            self._notify_callback(1, initial_positions)
            state = jax.block_until_ready(self._observed_warm_up(key, initial_positions))
            for chunk in _stream_chunks(self._advance_chains, key, state):
                for positions in np.asarray(chunk.draws).swapaxes(0, 1)[: chunk.length]:
                    self._notify_callback(chunk.gradients / chunk.length, positions)
        except Exception:
            # If it is None, this is the InterruptedError from `_notify_callback`, which JAX may
            # have wrapped.
            if self._should_stop is not None:
                raise

    def _advance_chains(self, seed: np.ndarray, state: Any, length: np.ndarray) -> StepResult:
        result = self._compiled_advance(seed, state, length)
        return result._replace(position=wait_for_draws(result.position).swapaxes(0, 1))

    def _observe_iteration(self, gradients: Any, positions: jax.Array) -> None:
        io_callback(self._notify_callback, None, gradients, positions)

    def _notify_callback(self, gradients: Any, positions: Any) -> None:
        if self._should_stop is None or self._should_stop(float(gradients), np.asarray(positions)):
            self._should_stop = None
            # Only an exception can stop a baseline's compiled warm-up.
            raise InterruptedError
