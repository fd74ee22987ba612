"""Observe a default warm-up round by round, which the public interface does not offer."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rhmc_jax.adaptation import burn_in
from rhmc_jax.adaptation.stage import WarmupState
from rhmc_jax.backends.cpu.executor import choose_executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.base import Point
from rhmc_jax.kernels.synchronous import EnsembleState
from rhmc_jax.sampling.warmup import run_warmup


def observe_warmup(
    key: Any,
    logdensity: Callable[..., Any],
    args: tuple[Any, ...],
    initial_positions: np.ndarray,
    should_stop: Callable[[int, np.ndarray], Any],
) -> int | None:
    """Run warm-up until `should_stop(gradient_count, positions)` is true after some round.

    Returns:
        The gradients per particle at that round, or None if warm-up ended first.
    """
    layout = Layout.infer(initial_positions, batch_axes=1)
    density = jax.device_put(Density.trace(logdensity, layout, args))
    executor = choose_executor(density, ParticleSharding(), len(initial_positions), ())
    particles = executor.evaluate(layout.stack_particles(initial_positions))
    ensemble = EnsembleState(Point(particles, particles), jax.random.key_data(key), np.uint32(0))
    nonlinear = burn_in.allocate_nonlinear_frame(particles)
    final_count: int | None = None

    def on_round(state: WarmupState) -> None:
        nonlocal final_count
        count = int(state.schedule.gradient_count)
        if should_stop(count, np.asarray(state.ensemble.point.untransformed.position).T):
            final_count = count

    state = executor.call(burn_in.init_warmup, layout, ensemble, nonlinear, None)
    run_warmup(executor, state, on_round, lambda: final_count is not None)
    return final_count
