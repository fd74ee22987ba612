"""`run`: Algorithm 1 of the paper on many particles, with nothing tuned."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rhmc_jax.api.arguments import build_dynamics
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.platform import jit
from rhmc_jax.core import validation
from rhmc_jax.core.conversion import convert_position
from rhmc_jax.core.density import Density, LogDensity
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.narrowing import check_data_fit_32_bits
from rhmc_jax.core.tracing import TracedFunction, describe_input, trace_function
from rhmc_jax.core.trees import Layout, PackedTree, PyTree, pack
from rhmc_jax.frames.base import Frame, Point, evaluate_in_frame
from rhmc_jax.integrators import Splitting, leapfrog
from rhmc_jax.kernels.asynchronous import AsynchronousDriver, ErrorCode
from rhmc_jax.kernels.dynamics import Dynamics, Info
from rhmc_jax.times import Schedule

_MESSAGES = {
    ErrorCode.MAX_STEPS: "needed more steps than max_steps. It bounds the sum over all iterations: "
    "raise it to about 1.5 * num_iterations * (1 + mean time / step_size), or more.",
    ErrorCode.INVALID_TIME: "drew a time that is negative, not finite or over 2**31 steps long. "
    "Check the schedule and step_size.",
    ErrorCode.INVALID_START: "started where the log density or its gradient is not finite. "
    "Pass particles at which both are finite.",
    ErrorCode.INVALID_GRADIENT: "reached a finite log density with a non-finite gradient, which "
    "adjust=False cannot correct. Check for a jnp.where whose other branch is not finite.",
}


class RunResult(NamedTuple):
    """What `run` returns. All but `gradients` have the particles on their leading axis."""

    particles: PyTree
    total_time: Array  # the sum of the times drawn
    gradients: Array  # evaluations computed for each particle, the first and idle ones included
    needed_gradients: Array  # those that a particle's own trajectories used
    acceptance_rate: Array  # the mean Metropolis probability
    divergences: Array
    completed: Array  # false only under a transformation, where nothing can be raised
    records: PyTree  # particles × iterations × ..., or None


def run(
    key: Array,
    logdensity: LogDensity,
    particles: PyTree,
    *,
    times: Schedule,
    num_iterations: int,
    step_size: float | Array,
    args: tuple[PyTree, ...] = (),
    adjust: bool = True,
    integrator: Splitting = leapfrog,
    frame: Frame | None = None,
    persistence: float | Array = 0.0,
    record: bool | Callable[[PyTree, Info], PyTree] = False,
    max_steps: int | None = None,
) -> RunResult:
    """Randomized HMC: Algorithm 1 of Mitra, Srinivasan, Wang and Wibisono (arXiv:2607.12902).

    In each iteration every particle draws its own momentum y ~ N(0, I) and time τ, and follows
    ẋ = y, ẏ = ∇log p(x) for exactly τ, in ⌈τ/step_size⌉ equal steps.

    Args:
        key: a random key.
        logdensity: `logdensity(position, *args)`, a scalar.
        particles: starting positions, any pytree, batched on the leading axis.
        times: a distribution from `rhmc.times`, or a function from the iteration 1, 2, ... to one.
        num_iterations: the paper's K.
        step_size: the longest step. Infinity makes each trajectory one step.
        args: data for the log density. New data of the same shape compiles nothing.
        adjust: whether to correct the discretization by a Metropolis test.
        integrator: a scheme from `rhmc.integrators`.
        frame: a change of variables from `rhmc.frames`, in which the dynamics run.
        persistence: ρ in the partial refreshment y ← ρ·y + √(1 − ρ²)·N(0, I).
        record: `True` keeps the position after each iteration; a function keeps
            `record(position, info)`.
        max_steps: a static bound on a particle's steps in the whole run. The loop then has exactly
            this length, and can be differentiated in reverse mode.

    Raises:
        RuntimeError: if a particle overflows `max_steps`, draws an impossible time, or starts
            where the density is not finite. Under `jit` or `vmap` that particle, its records and
            their derivatives are NaN instead, and `completed` is false.
    """
    validation.validate_key(key)
    particles = convert_position("particles", particles)
    layout, count = validation.validate_particles("particles", particles)
    num_iterations = validation.validate_count("num_iterations", num_iterations)
    if not (isinstance(record, bool) or callable(record)):
        raise TypeError(f"record must be a bool or a function of (position, info); got {record!r}.")
    check_data_fit_32_bits(logdensity, layout, args)
    result, error_code, failure_count = _run(
        key,
        Density.trace(logdensity, layout, args),
        pack(particles).numbers,
        build_dynamics(times, step_size, adjust, integrator, frame, persistence),
        num_iterations,
        _trace_record(record, layout) if record else None,
        record_length=num_iterations if record else None,
        max_steps=None if max_steps is None else validation.validate_count("max_steps", max_steps),
    )
    if not is_traced(error_code) and int(error_code):
        raise RuntimeError(
            f"{int(failure_count)} of {count} particles {_MESSAGES[ErrorCode(int(error_code))]}"
        )
    records = result.records.tree if record else None
    return result._replace(particles=result.particles.tree, records=records)


def _trace_record(record: Any, layout: Layout) -> TracedFunction:
    def record_vector(vector: Array, info: Info) -> PackedTree:
        position = layout.unflatten(vector)
        return pack(position if record is True else record(position, info))

    dtypes = (bool, layout.dtype, bool, jnp.int32, layout.dtype)
    info = Info._make(describe_input((), dtype) for dtype in dtypes)
    vector = describe_input((layout.size,), layout.dtype)
    return trace_function(record_vector, vector, info)[0]


@functools.partial(jit, static_argnames=["record_length", "max_steps"])
def _run(
    key: Array,
    density: Density,
    particles: list[Array],
    dynamics: Dynamics,
    num_iterations: Array | int,
    record: TracedFunction | None,
    record_length: int | None,  # only a run that records compiles for its length
    max_steps: int | None,
) -> tuple[RunResult, Array, Array]:
    layout = density.layout
    positions = layout.stack_particles(particles)
    dynamics = dynamics.cast_like(positions)

    @jax.jit  # traces the user's density once for all its uses
    def evaluate(z: Array) -> Point:
        # Carrying the original coordinates too would double the loop's memory traffic.
        point = evaluate_in_frame(functools.partial(evaluate_density, density), dynamics.frame, z)
        return point._replace(untransformed=None)  # type: ignore[arg-type]

    def get_positions(point: Point) -> Array:
        return dynamics.frame.forward(point.transformed.position)[0].T

    def observe(point: Point, info: Info) -> PackedTree | None:
        return None if record is None else jax.vmap(record)(get_positions(point), info)

    length = num_iterations if record_length is None else record_length
    driver = AsynchronousDriver(dynamics, evaluate, key, length, max_steps, observe)
    start = evaluate(dynamics.frame.inverse(positions))
    state, records = driver.run(start)

    completed, error_code = state.error_code == 0, jnp.max(state.error_code)
    cost = dynamics.integrator.gradients_per_step
    result = RunResult(
        particles=_invalidate_incomplete(
            completed, pack(layout.unflatten(get_positions(state.point)))
        ),
        total_time=state.totals.time,
        gradients=1 + cost * state.computed_steps,
        needed_gradients=1 + cost * state.totals.steps,
        acceptance_rate=state.totals.acceptance / state.totals.iterations.astype(layout.dtype),
        divergences=state.totals.divergences,
        completed=completed,
        records=_invalidate_incomplete(completed, records),
    )
    return result, error_code, jnp.sum(state.error_code == error_code)


@jax.vmap
def _invalidate_incomplete(completed: Array, tree: PyTree) -> PyTree:
    """NaN for an unfinished particle: by a product, so that derivatives are NaN as well."""

    def invalidate(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return leaf * jnp.where(completed, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(invalidate, tree)
