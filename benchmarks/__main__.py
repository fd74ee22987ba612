"""Measure accuracy, gradient counts and timings of `sample` with default tuning, per target."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rhmc_jax as rhmc
from benchmarks import metrics
from benchmarks.targets import TARGET_NAMES, MissingDataError, Target, load_target
from benchmarks.targets.target import identity
from benchmarks.warmup import observe_warmup

_COLUMNS = [
    *("target", "seed", "converged", "mean error", "sd error", "cold start", "warm-up", "cost"),
    *("µs per gradient", "time / vmap time", "compile s"),
]


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function()` and the elapsed seconds, device execution included."""
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


@jax.jit(static_argnums=0)
def _evaluate_with_vmap(logdensity: Callable[..., Any], positions: Any, args: Any) -> Any:
    return jax.vmap(lambda x: jax.value_and_grad(logdensity)(x, *args))(positions)


def time_vmap_gradient(target: Target, positions: np.ndarray) -> float:
    """Time a plain `vmap` of the value and gradient, at the sampler's matmul precision."""
    inputs = jax.device_put((positions, target.args))
    with jax.default_matmul_precision("highest"):
        return min(
            time_call(lambda: _evaluate_with_vmap(target.logdensity, *inputs))[1] for _ in range(5)
        )


def measure_cost(target: Target, result: rhmc.Result, max_gradients: int) -> tuple[str, float]:
    """Continue sampling until the ESS estimate converges.

    Args:
        target: The target that `result` sampled.
        result: The run to resume.
        max_gradients: Limit on gradients per particle.

    Returns:
        The formatted gradients per effective sample, and the seconds per ensemble gradient.
    """
    # Cost is measured on the sampled coordinates, except funnel's, which are too heavy-tailed.
    overrides = {
        "evaluation_transform": identity,
        "mean": np.asarray(result.mean),
        "sd": np.asarray(result.sd),
    }
    cost_target = target if target.name == "funnel" else dataclasses.replace(target, **overrides)  # type: ignore[arg-type]
    evaluator = metrics.StreamingEvaluator(cost_target, len(result.draws))
    step_count, min_seconds_per_gradient = int(result.state.parameters.num_steps), np.inf
    # Use long chunks: after a short one, the convergence check may run unrecorded iterations.
    chunk_length = int(np.clip(2**25 // (len(result.draws) * target.dim), 32, 512))
    while evaluator.draw_count * step_count < max_gradients:
        options: dict[str, Any] = {
            "args": target.args,
            "num_draws": chunk_length,
            "thin": 1,
            "throw": False,
        }
        result, elapsed = time_call(
            functools.partial(rhmc.resume, target.logdensity, result.state, **options)
        )
        min_seconds_per_gradient = min(
            min_seconds_per_gradient,
            elapsed / int(result.warmup_gradients + result.sampling_gradients),
        )
        evaluator.add_draws(np.asarray(result.draws))
        if (efficiency := evaluator.estimate_efficiency()).is_converged:
            break
    return (
        f"{'' if efficiency.is_converged else '≥ '}{efficiency.compute_cost(step_count):.1f}",
        min_seconds_per_gradient,
    )


def measure_target(target: Target, seed: int, options: argparse.Namespace) -> list[Any]:
    """Return the cells of `_COLUMNS` for one seed, given the command-line `options`."""
    key = jax.random.key(seed)
    initial_positions = metrics.draw_initial_positions(seed, options.particles, target.dim)
    compile_durations = []

    def record_compile_duration(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            compile_durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record_compile_duration)
    result = rhmc.sample(
        key, target.logdensity, particles=initial_positions, args=target.args, throw=False
    )
    jax.monitoring.unregister_event_duration_listener(record_compile_duration)
    errors = metrics.compute_errors(target, result.draws)
    row = [target.name, seed, "yes" if result.converged else "NO"]
    row += [f"{errors.mean_error:.3f}", f"{errors.sd_error:.1%}"]
    if not options.max_gradients:
        return [
            *row,
            "–",
            int(result.warmup_gradients),
            "–",
            "–",
            "–",
            f"{sum(compile_durations):.1f}",
        ]
    cold_start_gradients = observe_warmup(
        key,
        target.logdensity,
        target.args,
        initial_positions,
        lambda _, positions: metrics.compute_errors(target, positions).is_within_coarse_tolerance,
    )
    cost, seconds_per_gradient = measure_cost(target, result, options.max_gradients)
    row += [
        "not reached" if cold_start_gradients is None else int(cold_start_gradients),
        int(result.warmup_gradients),
        cost,
    ]
    vmap_time_ratio = seconds_per_gradient / time_vmap_gradient(
        target, np.asarray(result.state.particles)
    )
    return [
        *row,
        f"{1e6 * seconds_per_gradient:,.0f}",
        f"{vmap_time_ratio:.2f}",
        f"{sum(compile_durations):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="directory that contains posteriordb/ and german_credit/"
    )
    parser.add_argument("--targets", nargs="+", choices=TARGET_NAMES, default=TARGET_NAMES)
    parser.add_argument("--particles", type=int, default=metrics.COLD_START_PARTICLE_COUNT)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--permute", action="store_true", help="randomly permute the coordinates")
    parser.add_argument(
        "--max-gradients",
        type=int,
        default=40_000,
        help="gradient limit per particle for the cost estimate; 0 measures accuracy only",
    )
    options = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for name in options.targets:
        try:
            target = load_target(name, options.data)
        except MissingDataError as error:
            print(f"Skipping {name}: {error}")
            continue
        for seed in options.seeds:
            row = measure_target(
                target.permute_coordinates(seed) if options.permute else target, seed, options
            )
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
