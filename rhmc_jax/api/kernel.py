"""`kernel`: Algorithm 1 for one particle, one iteration at a time, in BlackJAX's protocol."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.api.arguments import build_dynamics
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.platform import jit
from rhmc_jax.core import validation
from rhmc_jax.core.control import unvmap_any
from rhmc_jax.core.conversion import convert_position
from rhmc_jax.core.density import Density, Evaluation, LogDensity
from rhmc_jax.core.jax_internals import is_transforming
from rhmc_jax.core.narrowing import check_data_fit_32_bits
from rhmc_jax.core.trees import Layout, PackedTree, PyTree, Value, pack
from rhmc_jax.frames.base import Frame, Point, evaluate_in_frame, pull_back_evaluation
from rhmc_jax.integrators import Splitting, leapfrog
from rhmc_jax.kernels.dynamics import Dynamics, Info
from rhmc_jax.kernels.transition import advance_trajectory, init_trajectory
from rhmc_jax.times import Schedule

Args = tuple[PyTree, ...]


class KernelState(NamedTuple):
    """One particle between iterations. Vectors follow the order of the position's leaves."""

    packed: PackedTree
    logdensity: Array
    gradient: Array
    momentum: Array
    iteration: Array  # how many are done
    is_stale: Value  # whether the cached density is for `args` that were passed to one call only

    @property
    def position(self) -> PyTree:
        return self.packed.tree


class Kernel(NamedTuple):
    """`init(position, rng_key=None, *, args=None)` and `step(key, state, *, args=None)`."""

    init: Callable[..., KernelState]
    step: Callable[..., tuple[KernelState, Info]]


def kernel(
    logdensity: LogDensity,
    *,
    times: Schedule,
    step_size: float | Array,
    args: Args = (),
    adjust: bool = True,
    integrator: Splitting = leapfrog,
    frame: Frame | None = None,
    persistence: float | Array = 0.0,
) -> Kernel:
    """Randomized HMC as a BlackJAX sampling algorithm.

    `step(key, state, args=new)` targets the density under `new` for that step, and re-evaluates
    the cached density first, so the kernel can be a block of a Gibbs sampler. `init` needs no key:
    the first step draws a whole momentum. A start where the density is not finite, or a time that
    cannot be integrated, makes the position NaN.

    Args:
        logdensity: `logdensity(position, *args)`, a scalar.
        times: a distribution from `rhmc.times`, or a function from the iteration 1, 2, ... to one.
        step_size: the longest step.
        args: data for the log density, unless `init` or `step` is given others.
        adjust: whether to correct the discretization by a Metropolis test.
        integrator: a scheme from `rhmc.integrators`.
        frame: a change of variables from `rhmc.frames`, in which the dynamics run.
        persistence: ρ in the partial refreshment y ← ρ·y + √(1 − ρ²)·N(0, I).
    """
    settings, own_args = (times, step_size, adjust, integrator, frame, persistence), args
    build_dynamics(*settings)  # to report invalid settings now; each step traces `times` again

    def init(
        position: PyTree, rng_key: Array | None = None, *, args: Args | None = None
    ) -> KernelState:
        position = convert_position("position", position)
        layout = validation.validate_position("position", position)
        args, is_stale = (own_args, False) if args is None else (args, True)
        check_data_fit_32_bits(logdensity, layout, args)
        density = Density.trace(logdensity, layout, args)
        return _init(density, pack(position).numbers, is_stale)

    def step(
        key: Array, state: KernelState, *, args: Args | None = None
    ) -> tuple[KernelState, Info]:
        validation.validate_key(key)
        if not isinstance(state, KernelState) or state.iteration.ndim:
            raise TypeError("step takes one particle's state, from init; use jax.vmap for many.")
        layout = Layout.infer(state.position)
        if args is not None:
            check_data_fit_32_bits(logdensity, layout, args)
        density = Density.trace(logdensity, layout, own_args if args is None else args)
        if not is_transforming():  # the density may have changed since it was cached
            state = state._replace(is_stale=np.True_)
        return _step(key, density, state, build_dynamics(*settings), args is not None)

    return Kernel(init, step)


def _build_state(
    layout: Layout, evaluation: Evaluation, momentum: Array, iteration: Array, is_stale: bool
) -> KernelState:
    return KernelState(
        packed=pack(layout.unflatten(evaluation.position[:, 0])),
        logdensity=evaluation.logdensity[0],
        gradient=evaluation.gradient[:, 0],
        momentum=momentum[:, 0],
        iteration=iteration,
        is_stale=jnp.asarray(is_stale),
    )


@functools.partial(jit, static_argnames="is_stale")
def _init(density: Density, position: list[Array], is_stale: bool) -> KernelState:
    column = density.layout.flatten(position)[:, None]
    momentum, iteration = jnp.zeros_like(column), jnp.zeros((), jnp.int32)
    evaluation = evaluate_density(density, column)
    return _build_state(density.layout, evaluation, momentum, iteration, is_stale)


@functools.partial(jit, static_argnames="is_stale")
def _step(
    key: Array, density: Density, state: KernelState, dynamics: Dynamics, is_stale: bool
) -> tuple[KernelState, Info]:
    column = density.layout.flatten(state.position)[:, None]
    dynamics, iteration = dynamics.cast_like(column), state.iteration + 1
    evaluate = functools.partial(evaluate_density, density)
    if is_stale:
        current = evaluate(column)
    else:
        cached = Evaluation(column, state.logdensity[None], state.gradient[:, None])
        current = jax.lax.cond(unvmap_any(state.is_stale), evaluate, lambda _: cached, column)
    start = Point(pull_back_evaluation(dynamics.frame, current), current)

    drawn = dynamics.begin_iteration(key, iteration[None], state.momentum[:, None])
    evaluate_point = functools.partial(evaluate_in_frame, evaluate, dynamics.frame)
    trajectory = init_trajectory(start, drawn.momentum)
    trajectory = advance_trajectory(
        dynamics.integrator, evaluate_point, trajectory, drawn.step_size, drawn.num_steps[0]
    )
    point, momentum, info = dynamics.finish_iteration(start, drawn, trajectory)

    is_valid = jnp.where(iteration > 1, dynamics.can_continue(start), start.transformed.is_finite)
    is_valid &= ~jnp.isnan(drawn.step_size)
    end = jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), point.untransformed)
    state = _build_state(density.layout, end, momentum, iteration, is_stale)
    return state, jax.tree.map(lambda leaf: leaf[0], info)
