"""Gradients to reduce f − f* by REDUCTION_FACTOR, for Algorithm 2 and three Optax optimizers.

Every method is given the exact smoothness L, and the growth constant α if there is one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import rhmc_jax as rhmc

REDUCTION_FACTOR = 1e-8
MAX_GRADIENTS = 200_000
SCALES = np.geomspace(1e-2, 1, 100)


class Problem(NamedTuple):
    """A convex function whose minimum is 0, at 0."""

    f: Callable[[Array], Array]
    smoothness: float
    alpha: float | None


PROBLEMS = {
    "quadratic": Problem(lambda x: 0.5 * jnp.sum((SCALES * x) ** 2), 1.0, 1e-4),
    "log cosh": Problem(
        lambda x: jnp.sum(jnp.logaddexp(SCALES * x, -SCALES * x) - np.log(2)), 1.0, None
    ),
    "flat minimum": Problem(lambda x: jnp.sum(jnp.sqrt(1 + (SCALES * x) ** 4) - 1), 8**0.5, None),
}


def build_optimizers(problem: Problem) -> dict[str, optax.GradientTransformation]:
    learning_rate, alpha = 1 / problem.smoothness, problem.alpha
    growing_optimizer = rhmc.optim.hamiltonian(learning_rate**0.5, rhmc.optim.growing(), mix=1)
    optimizers = {
        "gradient descent": optax.sgd(learning_rate),
        "Nesterov": optax.inject_hyperparams(optax.sgd)(
            learning_rate, _compute_momentum(problem), nesterov=True
        ),
        "L-BFGS": optax.lbfgs(),
        "Hamiltonian, growing T": growing_optimizer,
    }
    if alpha is not None:
        optimizers["Hamiltonian, constant T"] = rhmc.optim.hamiltonian(
            learning_rate**0.5, 2 / alpha**0.5
        )
    return optimizers


def _compute_momentum(problem: Problem) -> Any:
    if problem.alpha is None:
        return lambda k: k / (k + 3)
    root = (problem.alpha / problem.smoothness) ** 0.5
    return (1 - root) / (1 + root)


@functools.partial(jax.jit, static_argnums=(0, 1))
def count_gradients(f: Callable[[Array], Array], optimizer: Any, initial_position: Array) -> Array:
    """Count gradients until `f` falls by `REDUCTION_FACTOR`; infinity at `MAX_GRADIENTS`."""
    optimizer = optax.with_extra_args_support(optimizer)

    def should_continue(carry: tuple[Array, Any, Array]) -> Array:
        x, state, gradient_count = carry
        # Points along a trajectory are not iterates of Algorithm 2.
        is_mid_trajectory = (
            state.step > 0 if isinstance(state, rhmc.optim.HamiltonianState) else False
        )
        return (is_mid_trajectory | ~(f(x) <= REDUCTION_FACTOR * f(initial_position))) & (
            gradient_count < MAX_GRADIENTS
        )

    def apply_update(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        x, state, gradient_count = carry
        value, gradient = jax.value_and_grad(f)(x)
        updates, state = optimizer.update(
            gradient, state, x, value=value, grad=gradient, value_fn=f
        )
        # The next update reuses the gradient at the line search's last point.
        cost = optax.tree.get(state, "num_linesearch_steps", default=1)
        return x + updates, state, gradient_count + cost

    gradient_count = jax.lax.while_loop(
        should_continue,
        apply_update,
        (initial_position, optimizer.init(initial_position), jnp.array(0)),
    )[2]
    return jnp.where(gradient_count < MAX_GRADIENTS, gradient_count, jnp.inf)


def measure_gradient_counts() -> dict[str, dict[str, float]]:
    """Return the gradient counts, indexed by problem name and then by optimizer name."""
    with jax.enable_x64():
        initial_position = 3 * np.random.default_rng(0).normal(size=len(SCALES)) / SCALES
        return {
            name: {
                method: float(count_gradients(problem.f, optimizer, initial_position))
                for method, optimizer in build_optimizers(problem).items()
            }
            for name, problem in PROBLEMS.items()
        }
