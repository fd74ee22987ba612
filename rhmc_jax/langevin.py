"""The baselines of the paper's Table 2, as settings for `run` and `kernel`.

Both discretized Langevin dynamics are HMC with one leapfrog step in each iteration:

    rhmc.run(key, logdensity, particles, num_iterations=K, **rhmc.langevin.overdamped(0.01))
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from rhmc_jax.core.validation import validate_positive
from rhmc_jax.times import Fixed, Law


class _DiffusionTime(Law):
    """One leapfrog step of √(2h) is one Euler step of h, and adds h to `total_time`."""

    def quantile(self, level: Array) -> Array:
        return jnp.sqrt(2 * self.scale) * jnp.ones_like(level)

    def elapsed(self, time: Array) -> Array:
        return self.scale * jnp.ones_like(time)


def overdamped(step_size: float, *, adjust: bool = False) -> dict[str, Any]:
    """dx = ∇log p dt + √2 dW, by x ← x + h·∇log p + √(2h)·ξ.

    Args:
        step_size: the Euler step h.
        adjust: whether to apply a Metropolis test, which gives MALA.
    """
    times = _DiffusionTime(validate_positive("step_size", step_size))
    return {"times": times, "step_size": math.inf, "adjust": adjust}


def underdamped(step_size: float, friction: float, *, adjust: bool = False) -> dict[str, Any]:
    """dx = y dt, dy = (∇log p − γ·y) dt + √(2γ) dW, by the OBABO splitting.

    Args:
        step_size: the time step of one iteration.
        friction: the friction coefficient γ.
        adjust: whether to apply a Metropolis test.
    """
    step_size = validate_positive("step_size", step_size)
    decay = validate_positive("friction", friction) * step_size
    return {
        "times": Fixed(step_size),
        "step_size": math.inf,
        "adjust": adjust,
        "persistence": math.exp(-decay) if isinstance(decay, float) else jnp.exp(-decay),
    }
