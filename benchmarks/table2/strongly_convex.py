"""Total time to reduce KL by a given factor on Gaussians with curvatures from α to L = 1.

All these dynamics are linear. Two runs with one key, from a stationary and a shifted initial
distribution, therefore differ by the mean δ of the shifted distribution given the integration
times, and its KL is δ²/2σ². The average over particles equals the KL for fixed times, and is an
upper bound for random times.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rhmc_jax as rhmc

DIMENSION = 8
REDUCTION_FACTOR = 1e-3


class Method(NamedTuple):
    make_settings: Callable[[float], dict[str, Any]]  # Maps α to keyword arguments of `run`.
    count_iterations: Callable[[float], float]  # Maps α to an iteration count.
    particle_count: int = 1  # One suffices for fixed integration times.


def compute_curvatures(alpha: float) -> np.ndarray:
    return np.geomspace(alpha, 1, DIMENSION)


def logdensity(x: Array, precision: Array) -> Array:
    return -0.5 * jnp.sum(precision * x**2)


def make_exact_flow_settings(
    alpha: float, times: rhmc.times.Schedule, **overrides: Any
) -> dict[str, Any]:
    """Return keyword arguments of `run` for the exact flow with integration times `times`."""
    exact = rhmc.integrators.exact_gaussian(0, 1 / compute_curvatures(alpha))
    return {
        "times": times,
        "step_size": math.inf,
        "integrator": exact,
        "adjust": False,
        **overrides,
    }


METHODS = {
    "overdamped Langevin": Method(lambda a: rhmc.langevin.overdamped(0.5), lambda a: 10 / a),
    "underdamped Langevin": Method(
        lambda a: rhmc.langevin.underdamped(0.25, friction=2 * a**0.5), lambda a: 40 / a**0.5
    ),
    "HMC, short time": Method(
        lambda a: make_exact_flow_settings(a, rhmc.times.Fixed(1)), lambda a: 10 / a
    ),
    "HMC, partial refreshment": Method(
        lambda a: make_exact_flow_settings(
            a, rhmc.times.Fixed(1), persistence=math.exp(-2 * a**0.5)
        ),
        lambda a: 10 / a**0.5,
    ),
    "RHMC, triangular": Method(
        lambda a: make_exact_flow_settings(a, rhmc.times.Triangular(2 / a**0.5)), lambda a: 30, 4096
    ),
    "RHMC, exponential": Method(
        lambda a: make_exact_flow_settings(a, rhmc.times.Exponential(2 / a**0.5)),
        lambda a: 30,
        4096,
    ),
    # Half a period of the slowest axis, which only changes sign.
    "HMC, long time": Method(
        lambda a: make_exact_flow_settings(a, rhmc.times.Fixed(math.pi / a**0.5)), lambda a: 1000
    ),
}


def measure_kl_ratio(method: Method, alpha: float, record: bool) -> tuple[np.ndarray, float]:
    """Return KL/KL₀ and the mean total integration time.

    Args:
        method: The dynamics to run.
        alpha: Smallest curvature of the target.
        record: Whether to return the ratio after every iteration, or only after the last.
    """
    sd = compute_curvatures(alpha) ** -0.5
    initial_positions = sd * np.random.default_rng(0).normal(
        size=(method.particle_count, DIMENSION)
    )
    settings: dict[str, Any] = method.make_settings(alpha) | {"args": (sd**-2,), "record": record}
    iteration_count = math.ceil(method.count_iterations(alpha))
    runs = [
        rhmc.run(jax.random.key(0), logdensity, x, num_iterations=iteration_count, **settings)
        for x in (initial_positions, initial_positions + sd)
    ]
    stationary, shifted = (np.asarray(run.records if record else run.particles) for run in runs)
    ratio = np.mean(((shifted - stationary) / sd) ** 2, axis=(0, -1))
    return ratio, float(np.mean(np.asarray(runs[0].total_time)))


def measure_mixing_time(method: Method, alpha: float) -> float:
    """Return the total time after which KL/KL₀ stays below `REDUCTION_FACTOR`, or infinity."""
    ratios, total_time = measure_kl_ratio(method, alpha, record=True)
    if ratios[-1] > REDUCTION_FACTOR:
        return math.inf
    return (
        total_time * (np.flatnonzero(ratios > REDUCTION_FACTOR).max(initial=-1) + 2) / len(ratios)
    )


def measure_chebyshev_time(alpha: float) -> float:
    """Return the total time of the shortest sufficient cycle, among degrees 5% apart."""
    degree = 1
    while True:
        settings = make_exact_flow_settings(alpha, rhmc.times.chebyshev(alpha, 1, degree))
        cycle = Method(lambda _, s=settings: s, lambda _, n=degree: n)  # type: ignore[misc]
        ratio, total_time = measure_kl_ratio(cycle, alpha, record=False)
        if ratio <= REDUCTION_FACTOR:
            return total_time
        degree = math.ceil(1.05 * degree)


def measure_mixing_times(alphas: list[float]) -> dict[str, list[float]]:
    with jax.enable_x64():
        times = {name: [measure_mixing_time(m, a) for a in alphas] for name, m in METHODS.items()}
        return times | {"HMC, Chebyshev times": [measure_chebyshev_time(a) for a in alphas]}


def fit_exponent(alphas: list[float], times: list[float]) -> float:
    """Return the slope of log(`times`) against log(`alphas`); NaN if a time is infinite."""
    if not np.isfinite(times).all():
        return math.nan
    return float(np.polyfit(np.log(alphas), np.log(times), 1)[0])
