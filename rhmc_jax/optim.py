"""Algorithm 2 of the paper, optimization by averaged Hamiltonian flow, for Optax."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from rhmc_jax import times
from rhmc_jax.core.control import select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import PyTree
from rhmc_jax.core.validation import validate_non_negative, validate_positive
from rhmc_jax.frames.base import Point
from rhmc_jax.integrators import fit_steps, leapfrog

if TYPE_CHECKING:
    import optax

Horizon = float | Array | Callable[[Array], Any]


class HamiltonianState(NamedTuple):
    """The state of the current trajectory. Positions are relative to its initial position."""

    iteration: Array  # number of completed trajectories
    step: Array  # number of completed steps in the current trajectory
    num_steps: Array
    step_size: Array
    offset: PyTree
    momentum: PyTree
    average: PyTree  # partial sum of x̄


_UpdateResult = tuple[PyTree, HamiltonianState]


def growing(unit: float = 1.0) -> Callable[[Array], Array]:
    """The horizons T_k = unit·(9/8)^(k/2) of the convex rate, which requires `mix=1`.

    Args:
        unit: the factor T_0 that scales every horizon.
    """
    return Partial(times.compute_growing_horizon, validate_positive("unit", unit))


def validate_settings(step_size: Any, horizon: Horizon, mix: Any) -> tuple[Any, Horizon, Any]:
    """Return the settings, with concrete numbers converted to floats."""
    return (
        validate_positive("step_size", step_size),
        horizon if callable(horizon) else validate_positive("horizon", horizon),
        validate_non_negative("mix", mix),
    )


def hamiltonian(
    step_size: float | Array, horizon: Horizon, mix: float | Array = 0.0
) -> "optax.GradientTransformation":
    """Algorithm 2 of Mitra, Srinivasan, Wang and Wibisono (arXiv:2607.12902).

    From rest at x, follow ẍ = −∇f for time T, form x̄ = (2/T²)∫(T − t)·x_t dt, and restart from
    (x̄ + λ·x_T)/(1 + λ). Each update is one leapfrog step and the ⌈T/step_size⌉-th also applies the
    restart, so the parameters are the algorithm's iterates whenever `state.step` is 0.

    Args:
        step_size: the maximum step, below 2/√L for curvature L. Its square acts as a learning rate.
        horizon: T, or a function from the trajectory 1, 2, ... to T. A new horizon or step size
            takes effect when the next trajectory starts.
        mix: the weight λ of the endpoint x_T.
    """
    import optax  # slow to import, and most programs only sample

    step_size, horizon, mix = validate_settings(step_size, horizon, mix)

    def update(updates: PyTree, state: HamiltonianState, params: PyTree = None) -> _UpdateResult:
        time = horizon(state.iteration + 1) if callable(horizon) else horizon
        return _update_state(updates, state, time, step_size, mix)

    return optax.GradientTransformation(_init_state, update)  # type: ignore[arg-type]


def _init_state(params: PyTree) -> HamiltonianState:
    counts = [jnp.zeros((), jnp.int32) for _ in range(3)]
    accumulators = [jax.tree.map(_init_accumulator, params) for _ in range(3)]
    return HamiltonianState(*counts, jnp.zeros((), float), *accumulators)  # type: ignore[call-arg]


def _init_accumulator(leaf: Array) -> Array:
    """Return zeros in at least 32 bits, because half precision rounds small increments away."""
    dtype = jnp.result_type(leaf)
    return jnp.zeros_like(leaf, dtype if dtype.itemsize >= 4 else jnp.float32)


@jax.jit
def _update_state(
    gradients: PyTree, state: HamiltonianState, time: Array, step_size: Array, mix: Array
) -> _UpdateResult:
    dtype = state.step_size.dtype
    fitted = fit_steps(jnp.asarray(time, dtype), jnp.asarray(step_size, dtype))
    num_steps, step_size = select(state.step == 0, fitted, (state.num_steps, state.step_size))
    state = state._replace(num_steps=num_steps, step_size=step_size)

    advance_leaf = Partial(_advance_leaf, state, mix)
    results = jax.tree.map(advance_leaf, gradients, state.offset, state.momentum, state.average)
    outer, inner = jax.tree.structure(gradients), jax.tree.structure((0, 0, 0, 0))
    updates, *accumulators = jax.tree.transpose(outer, inner, results)
    step = (state.step + 1) % num_steps
    iteration = state.iteration + (step == 0).astype(jnp.int32)
    return updates, HamiltonianState(iteration, step, num_steps, step_size, *accumulators)


def _advance_leaf(state: HamiltonianState, mix: Array, *leaves: Array) -> tuple[Array, ...]:
    """Take one step for one parameter array. Returns its update, offset, momentum and average."""
    gradient, offset, momentum, average = leaves
    dtype, is_last = offset.dtype, state.step + 1 == state.num_steps
    step_size, force = state.step_size.astype(dtype), -gradient.astype(dtype)
    # Optax supplies the gradient at the end of a step only in the next call. Each step therefore
    # ends with zero force, and the next step applies the deferred momentum update.
    deferred_time = jnp.where(state.step > 0, leapfrog.kicks[-1] * step_size, 0)
    momentum = momentum + leapfrog.flow.kick(offset, force, deferred_time)
    end, momentum = leapfrog.step(_build_point, _build_point(offset, force), momentum, step_size)
    position = end.transformed.position

    # These weights integrate 2(T − t)/T² exactly against the piecewise linear trajectory.
    remaining = (state.num_steps - state.step - 1).astype(dtype)
    weight = jnp.where(is_last, 1 / 3, 2 * remaining) / state.num_steps.astype(dtype) ** 2
    average = average + weight * position
    mix = jnp.asarray(mix, dtype)
    target = jnp.where(is_last, (average + mix * position) / (1 + mix), position)
    accumulators = (jnp.where(is_last, 0, value) for value in (position, momentum, average))
    return (target - offset).astype(gradient.dtype), *accumulators


def _build_point(position: Array, force: Array | None = None) -> Point:
    force = jnp.zeros_like(position) if force is None else force
    evaluation = Evaluation(position, jnp.zeros(()), force)
    return Point(evaluation, evaluation)
