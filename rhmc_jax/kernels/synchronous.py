"""The driver of `sample`: all particles take the same number of steps, of their own random size.

No particle waits for another, and the particles stay independent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.core.control import select
from rhmc_jax.core.prng import RandomStream, draw_transition_noise
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.base import Point
from rhmc_jax.integrators import Evaluate, midpoint_kick
from rhmc_jax.kernels.transition import advance_trajectory, init_trajectory, select_proposal

_LOW_ACCEPTANCE = 0.01


class EnsembleState(NamedTuple):
    """The particles, and their position in the random stream."""

    point: Point
    key_data: Array
    iteration: Value


class KernelParameters(NamedTuple):
    """A trajectory has `num_steps` steps of step_size·(1 − u^jitter_exponent), for a uniform u.

    The rare short steps free a particle from a region where the usual ones are rejected.
    """

    step_size: Value
    step_size_multiplier: Array  # for each particle; below 1 only in warm-up
    num_steps: Value
    jitter_exponent: Value
    force_accept_threshold: Value  # see `select_proposal`


class TransitionCounts(NamedTuple):
    """Sums of `TransitionOutcome` for each particle. Drivers return them as a matrix's rows."""

    accepted: Array
    acceptance: Array
    diverged: Array
    blocked: Array
    unbounded: Array
    low_acceptance: Array  # not blocked, with an acceptance probability below `_LOW_ACCEPTANCE`


class DrawBlock(NamedTuple):
    """Consecutive draws of the ensemble, on the first axis."""

    position: Array
    stats: Array  # three rows: the log density, the mean acceptance, the number of divergences


class Probes(NamedTuple):
    """For each particle, a point at which to check the arithmetic."""

    position: Array
    logdensity: Array


class TransitionRequest(NamedTuple):
    """`num_draws` times `thin` transitions. All are traced, so one program serves every request."""

    frame: AdaptedFrame
    ensemble: EnsembleState
    parameters: KernelParameters
    num_draws: Value
    thin: Value


class TransitionResult(NamedTuple):
    ensemble: EnsembleState
    counts: Array  # the rows of `TransitionCounts`
    draws: Any = None  # a `DrawBlock`, padded with the last draw; None unless it is requested
    blocked: Any = None  # `Probes` with each particle's last blocked proposal, if it had one


def run_transitions(
    evaluate: Evaluate,
    point: Point,
    parameters: KernelParameters,
    stream: RandomStream,
    iteration_counts: Array,
) -> tuple[Point, Array, DrawBlock, Probes]:
    """Make one draw after each of `iteration_counts` transitions; see `TransitionResult`."""
    shape, dtype = point.transformed.position.shape, point.transformed.position.dtype
    step_size, multiplier, num_steps, jitter_exponent, threshold = parameters
    zeros = jnp.zeros((len(TransitionCounts._fields), shape[1]), dtype)

    def transition(_: Array, carry: Any) -> Any:
        start, iteration, blocked, counts = carry
        current = stream._replace(iteration=iteration)
        momentum, uniform = draw_transition_noise(current, shape, dtype)
        size = -step_size * multiplier * jnp.expm1(jitter_exponent * jnp.log(uniform[0]))
        trajectory = init_trajectory(start, momentum)
        end = advance_trajectory(midpoint_kick, evaluate, trajectory, size, num_steps)
        # Adaptation and diagnostics need a finite gradient at every particle.
        is_usable = end.point.transformed.is_finite
        point, outcome = select_proposal(start, end, uniform[1], threshold, is_usable)
        is_low = (outcome.acceptance < _LOW_ACCEPTANCE) & ~outcome.blocked
        blocked = select(outcome.blocked, Probes(*end.point.untransformed[:2]), blocked)
        return point, iteration + 1, blocked, counts + jnp.stack([*outcome, is_low], dtype=dtype)

    def draw(carry: Any, length: Array) -> tuple[Any, DrawBlock]:
        *state, rows = jax.lax.fori_loop(0, length, transition, (*carry[:-1], zeros))
        (position, logdensity, _), counts = state[0].untransformed, TransitionCounts(*rows)
        stats = jnp.stack([logdensity, counts.acceptance / length.clip(1), counts.diverged])
        return (*state, carry[-1] + rows), DrawBlock(position, stats)

    carry = (point, stream.iteration, Probes(*point.untransformed[:2]), zeros)
    (point, _, blocked, counts), draws = jax.lax.scan(draw, carry, iteration_counts)
    return point, counts, draws, blocked
