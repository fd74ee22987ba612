"""The ratio of gradients that `run` computes to those that the trajectories require."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rhmc_jax as rhmc

TIME_DISTRIBUTIONS = (
    rhmc.times.Triangular,
    rhmc.times.Exponential,
    rhmc.times.EndpointTriangular,
    rhmc.times.Fixed,
)
STEPS_PER_SCALE = 1, 3, 8, 25, 100


def logdensity(x: Array) -> Array:
    return -0.5 * jnp.square(x)


def measure_overhead(
    distribution: type[rhmc.times.Law], num_iterations: int, steps_per_scale: int
) -> float:
    """Return the ratio of computed to required gradients per particle.

    Args:
        distribution: Class of the integration-time distribution, instantiated with scale 1.
        num_iterations: Number of iterations of `run`.
        steps_per_scale: Reciprocal of the step size.
    """
    result = rhmc.run(
        jax.random.key(steps_per_scale),
        logdensity,
        np.zeros(4096, np.float32),
        times=distribution(1.0),
        num_iterations=num_iterations,
        step_size=1 / steps_per_scale,
    )
    return int(result.gradients) / np.asarray(result.needed_gradients).mean()


def measure_max_overheads(num_iterations: int) -> dict[str, float]:
    """Return each time distribution's maximum overhead over `STEPS_PER_SCALE`."""
    return {
        distribution.__name__: max(
            measure_overhead(distribution, num_iterations, steps) for steps in STEPS_PER_SCALE
        )
        for distribution in TIME_DISTRIBUTIONS
    }
