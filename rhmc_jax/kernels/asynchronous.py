"""The driver of `run`: each particle has its own step count, and begins its iterations by itself.

The loop runs in rounds. Idle particles begin an iteration, all take some steps, and those with no
steps left finish theirs. Random numbers depend only on the particle and its iteration, so the
rounds never affect a draw.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.core.control import select, unvmap_any
from rhmc_jax.core.trees import PyTree
from rhmc_jax.frames.base import Point
from rhmc_jax.integrators import Evaluate
from rhmc_jax.kernels.dynamics import Dynamics, Info, TrajectoryParameters
from rhmc_jax.kernels.transition import TrajectoryState, advance_trajectory, init_trajectory

# Beginning and finishing an iteration cost more than many cheap gradients. With this many rounds
# in an average trajectory, waiting for a round's end wastes about one step in sixteen.
ROUNDS_PER_TRAJECTORY = 8


class ErrorCode(enum.IntEnum):
    """Why a particle did not finish."""

    NONE = 0
    MAX_STEPS = 1
    INVALID_TIME = 2
    INVALID_START = 3
    INVALID_GRADIENT = 4


class Totals(NamedTuple):
    """Sums over each particle's finished iterations."""

    iterations: Array
    steps: Array
    divergences: Array
    acceptance: Array
    time: Array
    time_error: Array  # Kahan's compensation, without which a million short times sum 1% off

    def add(self, info: Info) -> "Totals":
        increment = info.time - self.time_error
        time = self.time + increment
        return Totals(
            iterations=self.iterations + 1,
            steps=self.steps + info.num_integration_steps,
            divergences=self.divergences + info.is_divergent.astype(jnp.int32),
            acceptance=self.acceptance + info.acceptance_rate,
            time=time,
            time_error=(time - self.time) - increment,
        )


class AsynchronousState(NamedTuple):
    """All particles between two rounds."""

    point: Point  # where the last iteration ended
    drawn: TrajectoryParameters  # of an idle particle, its momentum carries to the next iteration
    trajectory: TrajectoryState
    remaining_steps: Array
    error_code: Array
    totals: Totals
    computed_steps: Array  # a scalar: every step is computed for every particle


class AsynchronousDriver(NamedTuple):
    """Algorithm 1 for an ensemble."""

    dynamics: Dynamics
    evaluate: Evaluate
    key: Array
    num_iterations: Array | int
    max_steps: int | None  # if given, one scan runs this many rounds of one step
    observe: Callable[[Point, Info], PyTree]  # returns what to record, or None

    def run(self, start: Point) -> tuple[AsynchronousState, PyTree]:
        """Return the final state, and the records, shaped particles × iterations × ..."""

        def run_round(carry: Any, _: None) -> tuple[Any, None]:
            # The records stay outside the checkpoint, which would save them at every step.
            state, indices, values = jax.checkpoint(self._run_round, prevent_cse=False)(carry[0])
            records = jax.tree.map(functools.partial(_write_record, indices), carry[1], values)
            return (state, records), None

        def scan_rounds(carry: Any) -> Any:
            return jax.lax.scan(run_round, carry, length=self.max_steps or ROUNDS_PER_TRAJECTORY)[0]

        def allocate_record(value: Array) -> Array:
            return jnp.zeros_like(value, shape=(self.num_iterations, *value.shape))

        state = _init_state(start)
        info = self.dynamics.finish_iteration(start, state.drawn, state.trajectory)[2]
        carry = state, jax.tree.map(jax.vmap(allocate_record), self.observe(start, info))
        if self.max_steps:
            state, records = scan_rounds(carry)
        else:  # the number of rounds is random
            state, records = jax.lax.while_loop(
                lambda c: unvmap_any(self._is_active(c[0])), scan_rounds, carry
            )
        error_code = jnp.where(self._is_active(state), ErrorCode.MAX_STEPS.value, state.error_code)
        return state._replace(error_code=error_code), records

    def _is_active(self, state: AsynchronousState) -> Array:
        return (state.totals.iterations < self.num_iterations) & (state.error_code == 0)

    def _run_round(self, state: AsynchronousState) -> tuple[AsynchronousState, Array, PyTree]:
        dynamics, (point, drawn, trajectory, remaining, code, totals, _) = self.dynamics, state
        begins = self._is_active(state) & (remaining == 0)
        new = dynamics.begin_iteration(self.key, totals.iterations + 1, drawn.momentum)
        begun = (new, init_trajectory(point, new.momentum), new.num_steps)
        drawn, trajectory, remaining = select(begins, begun, (drawn, trajectory, remaining))
        code = jnp.where(begins & jnp.isnan(new.step_size), ErrorCode.INVALID_TIME.value, code)

        length = 1 if self.max_steps else _choose_round_length(remaining, totals)
        trajectory = advance_trajectory(
            dynamics.integrator, self.evaluate, trajectory, drawn.step_size, length, remaining
        )
        remaining = jnp.maximum(remaining - length, 0)

        finishes = self._is_active(state) & (code == 0) & (remaining == 0)
        indices = jnp.where(finishes, totals.iterations, self.num_iterations)
        end, momentum, info = dynamics.finish_iteration(point, drawn, trajectory)
        has_failed = finishes & ~dynamics.can_continue(end)
        code = jnp.where(has_failed, ErrorCode.INVALID_GRADIENT.value, code)
        finished = (end, momentum, totals.add(info))
        point, momentum, totals = select(finishes, finished, (point, drawn.momentum, totals))
        drawn, computed = drawn._replace(momentum=momentum), state.computed_steps + length
        state = AsynchronousState(point, drawn, trajectory, remaining, code, totals, computed)
        return state, indices, self.observe(point, info)


def _init_state(start: Point) -> AsynchronousState:
    # Built like `start`, so that everything is sharded as the particles are.
    momentum, real, _ = jax.tree.map(jnp.zeros_like, start.transformed)
    integer = real.astype(jnp.int32)
    return AsynchronousState(
        point=start,
        drawn=TrajectoryParameters(momentum, real, integer, real, real + 1),
        trajectory=init_trajectory(start, momentum),
        remaining_steps=integer,
        error_code=jnp.where(start.transformed.is_finite, integer, ErrorCode.INVALID_START.value),
        totals=Totals(integer, integer, integer, real, real, real),
        computed_steps=jnp.zeros((), jnp.int32),
    )


def _choose_round_length(remaining: Array, totals: Totals) -> Array:
    """A fraction of the average trajectory, between the fewest and the most `remaining` steps."""
    steps = jnp.sum(totals.steps + remaining, dtype=jnp.float32)
    trajectories = jnp.sum(totals.iterations + 1, dtype=jnp.float32)
    length = 1 + (steps / trajectories / ROUNDS_PER_TRAJECTORY).astype(jnp.int32)
    most = jnp.max(remaining)
    return jnp.clip(length, jnp.min(jnp.where(remaining > 0, remaining, most)), most)


@jax.vmap
def _write_record(index: Array, records: Array, value: Array) -> Array:
    """Store each particle's value at its own index; an index beyond the end stores nothing."""
    return records.at[index].set(value, mode="drop", unique_indices=True)
