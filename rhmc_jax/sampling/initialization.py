"""The initial particles, and the check that warm-up can begin from them."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.platform import jit
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.prng import RandomStream, draw_uniforms
from rhmc_jax.core.tracing import TracedFunction
from rhmc_jax.core.trees import Layout, PackedTree, Value
from rhmc_jax.core.validation import InvalidStartError

_STREAM_ITERATION = np.uint32(2**32 - 1)  # the iterations of transitions stay far below


@functools.partial(jit, static_argnames="count")
def scatter_particles(key_data: Array, layout: Layout, init: PackedTree, count: int) -> Array:
    """Return `count` positions, distributed uniformly around `init`."""
    center = layout.flatten(init.tree)[:, None]
    index = jnp.arange(count, dtype=center.dtype)
    is_close = (index + 1) % config.CLOSE_START_PERIOD == 0
    shrinkage = jnp.where(is_close, config.CLOSEST_START ** (index / count), 1)
    radius = jnp.maximum(config.START_RADIUS, config.RELATIVE_START_RADIUS * jnp.abs(center))
    stream = RandomStream(key_data, _STREAM_ITERATION)
    _, offsets = draw_uniforms(stream, (layout.size, count), center.dtype)
    return center + radius * shrinkage * offsets


def check_starts(executor: Executor, particles: Evaluation) -> Value:
    """Raise `InvalidStartError` if the model is invalid at the best start, or no start is finite.

    Nothing can be raised under a transformation, so return whether the model is invalid.
    """
    validate = executor.density.validate
    violations = {} if validate is None else _find_violations(validate, particles)
    if executor.is_traced:
        return jnp.any(jnp.array([False, *violations.values()]))
    for message, is_violated in violations.items():
        if is_violated:
            raise InvalidStartError(message)
    value_count, gradient_count = map(int, executor.call(_count_nonfinite, particles))
    if value_count + gradient_count == executor.num_particles:
        raise InvalidStartError(
            f"None of the {executor.num_particles} starts is usable: the log density's value is "
            f"NaN or infinite at {value_count} of them, and its gradient at {gradient_count} more. "
            "Start inside the support, and check the data and both branches of any jnp.where for "
            "NaN."
        )
    return np.False_


@jit
def _find_violations(validate: TracedFunction, particles: Evaluation) -> dict[str, Array]:
    values = particles.logdensity
    best = jnp.argmax(jnp.where(jnp.isfinite(values), values, -jnp.inf))
    return validate(particles.position[:, best])


def _count_nonfinite(particles: Evaluation) -> tuple[Array, Array]:
    has_value = xp.isfinite(particles.logdensity)
    return (~has_value).sum(), (has_value & ~particles.is_finite).sum()


def has_density_changed(cached: Evaluation, current: Evaluation) -> Array:
    """Whether two evaluations differ by more than another device or version would round them."""
    tolerance = 8 * np.finfo(cached.logdensity.dtype).eps * abs(cached.logdensity) + 1e-4
    size = abs(cached.gradient) + abs(cached.gradient).mean(axis=1, keepdims=True)
    has_same_value = abs(current.logdensity - cached.logdensity) <= tolerance
    return ~(has_same_value.all() & (abs(current.gradient - cached.gradient) <= 0.01 * size).all())
