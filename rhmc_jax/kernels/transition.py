"""One RHMC transition. Columns never interact, so each is one particle.

Drivers supply the random numbers, and decide how many steps each particle takes.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rhmc_jax.core.control import select
from rhmc_jax.frames.base import Point
from rhmc_jax.integrators import Evaluate, Flow, Splitting

DIVERGENCE_THRESHOLD = 1000.0  # of the energy error, in nats
METROPOLIS, UNADJUSTED = float("inf"), float("-inf")  # the extremes of `force_accept_threshold`


class TrajectoryState(NamedTuple):
    point: Point
    momentum: Array
    initial_energy: Array
    lowest_logdensity: Array  # finite; it distinguishes a divergence from a support boundary


class TransitionOutcome(NamedTuple):
    accepted: Array
    acceptance: Array  # the Metropolis probability
    diverged: Array  # the energy error exceeded `DIVERGENCE_THRESHOLD`
    blocked: Array  # it did not diverge, but the proposal is not finite or not usable
    unbounded: Array  # it did not diverge, and the proposal's log density is +inf


class _FiniteFlow(NamedTuple):
    """A flow with no kick where the gradient is not finite.

    A kick that depends on the position alone is reversible and preserves volume, whatever its
    value, so Metropolis stays exact. The positions stay finite, and show where a proposal failed.
    """

    flow: Flow

    def drift(self, position: Array, momentum: Array, time: Array) -> tuple[Array, Array]:
        return self.flow.drift(position, momentum, time)

    def kick(self, position: Array, gradient: Array, time: Array) -> Array:
        kick = self.flow.kick(position, gradient, time)
        return jnp.where(jnp.isfinite(kick), kick, 0)


def compute_energy(point: Point, momentum: Array) -> Array:
    return 0.5 * jnp.sum(momentum**2, axis=0) - point.transformed.logdensity


def init_trajectory(point: Point, momentum: Array) -> TrajectoryState:
    position, logdensity, gradient = point.transformed
    chex.assert_shape([position, gradient, momentum], (len(position), *logdensity.shape))
    return TrajectoryState(point, momentum, compute_energy(point, momentum), logdensity)


def advance_trajectory(
    integrator: Splitting,
    evaluate: Evaluate,
    trajectory: TrajectoryState,
    step_size: Array,
    num_steps: ArrayLike,
    remaining_steps: Array | None = None,
) -> TrajectoryState:
    """The step loop of every driver.

    Args:
        integrator: the splitting scheme.
        evaluate: returns the `Point` at frame coordinates.
        trajectory: the state to continue.
        step_size: for each particle.
        num_steps: the length of the loop. Reverse-mode differentiation needs a Python integer.
        remaining_steps: for each particle, if some are to stop before the loop ends.
    """
    integrator = dataclasses.replace(integrator, flow=_FiniteFlow(integrator.flow))

    def step(index: Array, state: TrajectoryState) -> TrajectoryState:
        # A step of size zero leaves a particle where it is, with no copying.
        is_active = remaining_steps is None or index < remaining_steps
        size = jnp.where(is_active, step_size, 0)
        point, momentum = integrator.step(evaluate, state.point, state.momentum, size)
        value, lowest = point.transformed.logdensity, state.lowest_logdensity
        lowest = jnp.where(jnp.isfinite(value), jnp.minimum(lowest, value), lowest)
        return TrajectoryState(point, momentum, state.initial_energy, lowest)

    return jax.lax.fori_loop(0, num_steps, step, trajectory)


def select_proposal(
    start: Point,
    trajectory: TrajectoryState,
    uniform: Array,
    force_accept_threshold: ArrayLike,
    is_usable: ArrayLike = True,
) -> tuple[Point, TransitionOutcome]:
    """The Metropolis test: return the end of `trajectory` if it is accepted, else `start`.

    Args:
        start: where the trajectory began.
        trajectory: its final state. It is rejected if the log density or momentum is not finite.
        uniform: a uniform random number on (0, 1) for each particle.
        force_accept_threshold: a larger gain in log density is accepted without the test.
        is_usable: false for the proposals that must be rejected.
    """
    end, initial_energy = trajectory.point.transformed.logdensity, trajectory.initial_energy
    error = compute_energy(trajectory.point, trajectory.momentum) - initial_energy
    is_valid = jnp.isfinite(end) & jnp.all(jnp.isfinite(trajectory.momentum), axis=0) & is_usable
    is_forced = end - start.transformed.logdensity > force_accept_threshold
    exceeded_threshold = -trajectory.lowest_logdensity - initial_energy > DIVERGENCE_THRESHOLD
    diverged = exceeded_threshold | (is_valid & (error > DIVERGENCE_THRESHOLD))
    outcome = TransitionOutcome(
        accepted=is_valid & ((jnp.log(uniform) < -error) | is_forced),
        acceptance=jnp.where(is_valid, jnp.exp(-jnp.maximum(error, 0)), 0),
        diverged=diverged,
        blocked=~is_valid & ~diverged,
        unbounded=jnp.isposinf(end) & ~diverged,
    )
    return select(outcome.accepted, trajectory.point, start), outcome
