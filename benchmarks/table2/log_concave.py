"""Total time until KL < ε on a target ∝ 1/cosh(x/w), which is log-concave but not strongly so.

The reference KL comes from quadrature, and a second estimate from the particles of `run`. Both use
units of the width w, which divides integration times by w and diffusion times by w².
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import xlogy

import rhmc_jax as rhmc
from benchmarks.table2.quadrature import TIME_STEP, QuadratureGrid, log_cosh

INITIAL_MEAN = 10.0  # Mean of the initial distribution, whose sd is 1.
PARTICLE_COUNT = 32768
BIN_COUNT = 32
MAX_HORIZON = 6.0
LANGEVIN_STEP_COUNT = 600  # Each of length TIME_STEP.


class MixingTimes(NamedTuple):
    width: float
    eps: float
    rhmc: float
    rhmc_particles: float
    rhmc_bound: float
    langevin: float
    langevin_particles: float
    langevin_bound: float


def logdensity(x: Array) -> Array:
    return -jnp.logaddexp(x, -x)


def compute_bin_index(x: Array, info: Any) -> Array:
    """Return the index of the bin that contains `x`; bins have equal target probability."""
    cdf = 2 / jnp.pi * jnp.arctan(jnp.exp(x))
    return jnp.minimum(cdf * BIN_COUNT, BIN_COUNT - 1).astype(jnp.int8)


def estimate_particle_kl(**settings: Any) -> np.ndarray:
    """Estimate the bias-corrected binned KL after each iteration. Binning cannot increase KL."""
    initial_positions = INITIAL_MEAN + np.random.default_rng(0).normal(size=PARTICLE_COUNT)
    bins = rhmc.run(
        jax.random.key(0), logdensity, initial_positions, record=compute_bin_index, **settings
    ).records
    frequencies = (
        np.array([np.bincount(row, minlength=BIN_COUNT) for row in np.asarray(bins).T])
        / PARTICLE_COUNT
    )
    return xlogy(frequencies, frequencies * BIN_COUNT).sum(axis=1) - (BIN_COUNT - 1) / (
        2 * PARTICLE_COUNT
    )


def find_crossing_time(elapsed_times: np.ndarray, kls: Any, eps: float) -> float:
    """Return the first of `elapsed_times` at which `kls` is below `eps`, or infinity."""
    return float(elapsed_times[np.asarray(kls) < eps].min(initial=np.inf))


def measure_mixing_times(width: float, tolerances: list[float]) -> list[MixingTimes]:
    """Return one row per KL threshold in `tolerances`, for the target with w = `width`."""
    grid = QuadratureGrid(log_cosh, np.tanh, half_width=24, point_count=601)
    times = rhmc.times.growing(1 / width)
    iteration_count = math.ceil(2 * math.log(MAX_HORIZON * width, rhmc.times.GROWTH))
    initial_ratio = grid.make_normal_ratio(INITIAL_MEAN, 1)
    initial_kl, w2 = grid.compute_kl(initial_ratio), width * grid.compute_w2(initial_ratio)
    rhmc_kls = [
        grid.compute_kl(ratio)
        for ratio in grid.iterate_rhmc(initial_ratio, times, iteration_count)[1:]
    ]
    langevin_kls = [
        grid.compute_kl(ratio)
        for ratio in grid.iterate_langevin(initial_ratio, LANGEVIN_STEP_COUNT)[1:]
    ]
    rhmc_particle_kls = estimate_particle_kl(
        times=times, num_iterations=iteration_count, step_size=0.2
    )
    langevin_particle_kls = estimate_particle_kl(
        num_iterations=LANGEVIN_STEP_COUNT, **rhmc.langevin.overdamped(TIME_STEP, adjust=True)
    )
    # Expected total time: the mean of the endpoint-triangular distribution is 2T/3.
    rhmc_times = width * np.cumsum([2 * times(k + 1).scale / 3 for k in range(iteration_count)])
    langevin_times = width**2 * TIME_STEP * np.arange(1, LANGEVIN_STEP_COUNT + 1)
    return [
        MixingTimes(
            width=width,
            eps=eps,
            rhmc=find_crossing_time(rhmc_times, rhmc_kls, eps),
            rhmc_particles=find_crossing_time(rhmc_times, rhmc_particle_kls, eps),
            rhmc_bound=rhmc.theory.plan_log_concave(initial_kl, w2, eps).total_time,
            langevin=find_crossing_time(langevin_times, langevin_kls, eps),
            langevin_particles=find_crossing_time(langevin_times, langevin_particle_kls, eps),
            langevin_bound=rhmc.theory.langevin_bound(w2, time=1) / eps,
        )
        for eps in tolerances
    ]
