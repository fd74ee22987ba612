"""The settings of Algorithm 1, and the two ends of an iteration that `run` and `kernel` share."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.core.prng import RandomStream, draw_transition_noise
from rhmc_jax.frames.base import Frame, Point
from rhmc_jax.integrators import Splitting, fit_steps
from rhmc_jax.kernels.transition import METROPOLIS, TrajectoryState, select_proposal
from rhmc_jax.times import Law, Schedule


class Info(NamedTuple):
    """The outcome of one iteration, under BlackJAX's names where it has them."""

    is_accepted: Array
    acceptance_rate: Array  # the Metropolis probability, whether or not the test is made
    is_divergent: Array
    num_integration_steps: Array
    time: Array  # the time drawn, which is the time integrated


class TrajectoryParameters(NamedTuple):
    """The random choices of one iteration."""

    momentum: Array
    time: Array
    num_steps: Array
    step_size: Array  # NaN where the time cannot be integrated
    uniform: Array  # for the Metropolis test


class Dynamics(NamedTuple):
    """The settings, as a pytree, so that new values compile nothing."""

    times: Schedule
    step_size: Any
    force_accept_threshold: Any
    integrator: Splitting
    frame: Frame
    persistence: Any

    def cast_like(self, positions: Array) -> "Dynamics":
        """Return these dynamics in the dtype of `positions`, after checking their dimension."""
        for name, function in [
            ("frame", lambda z: self.frame.forward(z)[0]),
            ("integrator", lambda z: self.integrator.flow.kick(z, z, z)),
        ]:
            try:
                chex.assert_shape(jax.eval_shape(function, positions), positions.shape)
            except (AssertionError, TypeError, ValueError, IndexError) as error:
                message = f"The {name} does not fit a position of {len(positions)} numbers."
                raise ValueError(message) from error

        def cast(leaf: Array) -> Array:
            is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf, positions.dtype) if is_float else leaf

        # A traced schedule fixes the types of its data; `_draw_time` casts its result.
        return Dynamics(self.times, *jax.tree.map(cast, self[1:]))

    def begin_iteration(
        self, key: Array, iteration: Array, momentum: Array
    ) -> TrajectoryParameters:
        """Draw each particle's `iteration`, counted from 1, given its previous `momentum`."""
        stream = RandomStream(jax.random.key_data(key), iteration)
        normal, uniform = draw_transition_noise(stream, momentum.shape, momentum.dtype)
        persistence = jnp.where(iteration > 1, self.persistence, 0)
        momentum = persistence * momentum + jnp.sqrt(1 - persistence**2) * normal
        length, time = jax.vmap(self._draw_time)(iteration, uniform[0])
        return TrajectoryParameters(momentum, time, *fit_steps(length, self.step_size), uniform[1])

    def finish_iteration(
        self, start: Point, drawn: TrajectoryParameters, end: TrajectoryState
    ) -> tuple[Point, Array, Info]:
        """Return the next point and momentum. A rejection negates it, as persistence requires."""
        point, outcome = select_proposal(start, end, drawn.uniform, self.force_accept_threshold)
        momentum = jnp.where(outcome.accepted, end.momentum, -drawn.momentum)
        return point, momentum, Info(*outcome[:3], drawn.num_steps, drawn.time)

    def can_continue(self, point: Point) -> Array:
        """Only Metropolis corrects the substitute force at a gradient that is not finite."""
        state, is_adjusted = point.transformed, self.force_accept_threshold == METROPOLIS
        return jnp.where(is_adjusted, jnp.isfinite(state.logdensity), state.is_finite)

    def _draw_time(self, iteration: Array, level: Array) -> tuple[Array, Array]:
        law = self.times(iteration)
        if not isinstance(law, Law) or jnp.ndim(law.scale) != 0:
            raise TypeError(f"A schedule must return one times.Law, as Fixed(1.0); got {law!r}.")
        law = jax.tree.map(lambda scale: jnp.asarray(scale, level.dtype), law)
        length = law.quantile(level)
        return length, law.elapsed(length)
