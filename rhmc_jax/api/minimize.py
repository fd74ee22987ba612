"""`minimize`: Algorithm 2 of the paper in one call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax import optim
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.platform import jit
from rhmc_jax.core import validation
from rhmc_jax.core.conversion import convert_position
from rhmc_jax.core.density import Density, Evaluation
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.narrowing import check_data_fit_32_bits
from rhmc_jax.core.tracing import trace_schedule
from rhmc_jax.core.trees import PyTree, pack


class Minimum(NamedTuple):
    """What `minimize` returns."""

    position: PyTree
    value: Array
    values: Array  # f at the start and after each iteration
    gradients: Array  # evaluations made so far, at the same moments
    total_time: Array


class _LoopState(NamedTuple):
    evaluation: Evaluation
    state: Any
    gradients: Array


def minimize(
    f: Callable[..., Array],
    x0: PyTree,
    *,
    horizon: optim.Horizon,
    num_iterations: int,
    step_size: float | Array,
    mix: float | Array = 0.0,
    args: tuple[PyTree, ...] = (),
) -> Minimum:
    """Minimize `f(x, *args)` from `x0`, any pytree, by `num_iterations` averaged trajectories.

    See `rhmc.optim.hamiltonian` for the algorithm. Memory does not grow with the
    horizon. A result that is not finite raises `RuntimeError`, or is returned under `jit`.

    Args:
        f: the objective, a scalar.
        x0: the initial position.
        horizon: the time of a trajectory, or a function from the iteration 1, 2, ... to it.
        num_iterations: the number of trajectories.
        step_size: the longest leapfrog step.
        mix: λ ≥ 0, the weight of a trajectory's end point beside its average.
        args: data for `f`.
    """
    x0 = convert_position("x0", x0)
    step_size, horizon, mix = optim.validate_settings(step_size, horizon, mix)
    layout = validation.validate_position("x0", x0)
    check_data_fit_32_bits(f, layout, args)
    best = _minimize(
        Density.trace(f, layout, args),
        pack(x0).numbers,
        (step_size, trace_schedule(horizon) if callable(horizon) else horizon, mix),
        validation.validate_count("num_iterations", num_iterations),
    )
    if not is_traced(best.value) and not np.isfinite(float(best.value)):
        first = np.argmin(np.isfinite(np.asarray(best.values)))
        raise RuntimeError(
            f"f is not finite after iteration {first}. Lower step_size to below 2/√L for "
            "curvature L, and check that the gradient is finite and every horizon positive."
            if first
            else "f is not finite at x0. Pass an x0 at which it is finite."
        )
    return best._replace(position=best.position.tree)


@functools.partial(jit, static_argnames="num_iterations")
def _minimize(
    f: Density, x0: list[Array], settings: tuple[Any, ...], num_iterations: int
) -> Minimum:
    optimizer = optim.hamiltonian(*settings)
    evaluate = jax.jit(functools.partial(evaluate_density, f))  # traced once for both its uses

    def step(loop: _LoopState) -> _LoopState:
        update, state = optimizer.update(loop.evaluation.gradient, loop.state)
        return _LoopState(evaluate(loop.evaluation.position + update), state, loop.gradients + 1)

    def run_trajectory(loop: _LoopState, iteration_count: Array) -> tuple[_LoopState, Any]:
        loop = jax.lax.while_loop(lambda loop: loop.state.iteration == iteration_count, step, loop)
        time = loop.state.step_size * loop.state.num_steps.astype(float)
        return loop, (loop.evaluation.logdensity[0], loop.gradients, time)

    column = f.layout.flatten(x0)[:, None]
    start = _LoopState(evaluate(column), optimizer.init(column), jnp.ones((), jnp.int32))
    iterations = jnp.arange(num_iterations, dtype=jnp.int32)
    end, (values, gradients, horizons) = jax.lax.scan(run_trajectory, start, iterations)
    return Minimum(
        position=pack(f.layout.unflatten(end.evaluation.position[:, 0])),
        value=values[-1],
        values=jnp.append(start.evaluation.logdensity, values),
        gradients=jnp.append(start.gradients, gradients),
        total_time=jnp.sum(horizons),
    )
