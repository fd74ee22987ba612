"""Measure time and peak memory of each interface against particles, dimension and draws.

Each row runs in a new process on an independent normal, so library overhead dominates.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rhmc_jax as rhmc
from benchmarks.race.timer import Timer
from benchmarks.race.trials import get_peak_memory_mb

# Returns the gradient count per particle and the result to block on.
BenchmarkCall = Callable[[], Any]


class ProblemSize(NamedTuple):
    dim: int
    particles: int
    draws: int = 32  # Or iterations.

    @property
    def sd(self) -> np.ndarray:
        return np.geomspace(0.1, 10, self.dim, dtype=np.float32)

    @property
    def initial_positions(self) -> np.ndarray:
        return np.ones((self.particles, self.dim), np.float32)


_SERIES = {
    "particles": [ProblemSize(10, n) for n in (64, 10_000, 1_000_000)],
    "dimension": [ProblemSize(d, 64) for d in (2, 1000, 100_000)],
    "draws": [ProblemSize(10, 512, n) for n in (100, 10_000)],
}


def _normal_logdensity(x: Array, sd: Array) -> Array:
    return -0.5 * jnp.sum((x / sd) ** 2)


def _make_sampling_call(
    size: ProblemSize, function: Callable[..., rhmc.Result], *args: Any, **options: Any
) -> BenchmarkCall:
    def call_interface() -> Any:
        counts = {"num_particles": size.particles, "num_draws": size.draws}
        result = function(jax.random.key(0), *args, **counts, **options)
        return result.warmup_gradients + result.sampling_gradients, result

    return call_interface


def _make_sample_call(size: ProblemSize) -> BenchmarkCall:
    return _make_sampling_call(
        size, rhmc.sample, _normal_logdensity, np.zeros(size.dim), args=(size.sd,)
    )


def _make_numpyro_call(size: ProblemSize) -> BenchmarkCall:
    import numpyro

    def model(sd: Array) -> None:
        numpyro.sample("x", numpyro.distributions.Normal(0, sd))

    return _make_sampling_call(size, rhmc.sample_numpyro, model, size.sd)


def _make_pymc_call(size: ProblemSize) -> BenchmarkCall:
    import pymc

    with pymc.Model() as model:
        pymc.Normal("x", 0, size.sd)
    return _make_sampling_call(size, rhmc.sample_pymc, model)


def _make_run_call(size: ProblemSize) -> BenchmarkCall:
    def call_interface() -> Any:
        result = rhmc.run(
            jax.random.key(0),
            _normal_logdensity,
            size.initial_positions,
            times=rhmc.times.Exponential(0.1),
            num_iterations=size.draws,
            step_size=0.05,
            args=(size.sd,),
        )
        return result.gradients, result

    return call_interface


def _make_minimize_call(size: ProblemSize) -> BenchmarkCall:
    """Minimize from each particle's initial position, under `vmap`."""
    settings: dict[str, Any] = {"horizon": 0.25, "num_iterations": size.draws, "step_size": 0.05}
    minimize_single = functools.partial(
        rhmc.minimize, lambda x, sd: -_normal_logdensity(x, sd), args=(size.sd,), **settings
    )

    def call_interface() -> Any:
        result = jax.jit(jax.vmap(minimize_single))(size.initial_positions)
        return np.asarray(result.gradients)[0, -1], result

    return call_interface


_INTERFACES = {
    "sample": _make_sample_call,
    "sample_numpyro": _make_numpyro_call,
    "sample_pymc": _make_pymc_call,
    "run": _make_run_call,
    "minimize": _make_minimize_call,
}


def _measure_interface(interface: str, size: ProblemSize) -> str:
    call_interface, timer = _INTERFACES[interface](size), Timer()
    with timer.measure_time():
        gradients = int(jax.block_until_ready(call_interface())[0])
    nanoseconds_per_element = 1e9 * timer.run_seconds / (gradients * size.dim * size.particles)
    times = f"{timer.compile_seconds:.1f} | {timer.run_seconds:.2f}"
    return f"{times} | {gradients:,} | {nanoseconds_per_element:,.0f} | {get_peak_memory_mb():,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--series", nargs="+", choices=list(_SERIES), default=list(_SERIES))
    parser.add_argument("--interfaces", nargs="+", choices=list(_INTERFACES), default=_INTERFACES)
    options = parser.parse_args()
    columns = [
        "interface",
        *ProblemSize._fields,
        "compile s",
        "s",
        "gradients",
        "ns per element",
        "peak MB",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    spawn_context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool:
        for interface in options.interfaces:
            for size in (size for name in options.series for size in _SERIES[name]):
                sizes = " | ".join(f"{number:,}" for number in size)
                measurements = pool.submit(_measure_interface, interface, size).result()
                print(f"| {interface} | {sizes} | {measurements} |", flush=True)


if __name__ == "__main__":
    main()
