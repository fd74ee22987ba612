"""The runs behind the stored checkpoints, one for each kind of frame.

Commit 220f97d ran this script to write `format_1/`. The fixtures of a released format are never
rewritten: they hold every later release to that format.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import rhmc_jax as rhmc


def compute_normal_logdensity(position):
    return -0.5 * (jnp.sum((position["location"] - 3) ** 2) + (position["log_scale"] / 0.5) ** 2)


def compute_funnel_logdensity(position):
    log_scale, offsets = position["log_scale"], position["location"] - 3
    standardized = {"location": 3 + offsets * jnp.exp(-log_scale), "log_scale": log_scale}
    return compute_normal_logdensity(standardized) - offsets.size * log_scale


# The log density, the size of `location` and the number of particles.
RUNS = {
    "diagonal": (compute_normal_logdensity, 15, 24),
    "low_rank": (compute_normal_logdensity, 39, 64),
    "dense": (compute_normal_logdensity, 2, 128),
    "nonlinear": (compute_funnel_logdensity, 4, 256),
}

if __name__ == "__main__":
    for name, (logdensity, size, num_particles) in RUNS.items():
        init = {"location": np.zeros(size, np.float32), "log_scale": np.float32(0)}
        result = rhmc.sample(jax.random.key(0), logdensity, init, num_particles=num_particles)
        rhmc.save(Path(sys.argv[1]) / f"{name}.npz", result.state)
