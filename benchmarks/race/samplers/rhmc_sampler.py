"""rhmc_jax with default settings, through its public API."""

import functools
import itertools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

import rhmc_jax as rhmc
from benchmarks.race.samplers import (
    Chunk,
    IterationCallback,
    Sampler,
    is_cpu_backend,
    wait_for_draws,
)
from benchmarks.targets import Target
from benchmarks.warmup import observe_warmup

_MIN_DRAW_COUNT = 32  # With fewer draws, the convergence check runs unrecorded iterations.


class RhmcSampler(Sampler):
    def __init__(self, target: Target) -> None:
        self.target, self.chain_count = target, rhmc.default_num_particles(target.dim)
        self._sample: Any = functools.partial(
            rhmc.sample, logdensity=target.logdensity, num_draws=_MIN_DRAW_COUNT, throw=False
        )

    def generate_chunks(
        self, key: Any, initial_positions: np.ndarray
    ) -> Generator[Chunk, None, None]:
        options: dict[str, Any] = {"args": self.target.args, "throw": False}
        max_draws, max_elements = (256, 2**23) if is_cpu_backend() else (2048, 2**27)
        max_chunk_length = min(max_draws, max_elements // initial_positions.size)
        result = self._sample(key, particles=initial_positions, args=self.target.args)
        for call_count in itertools.count(1):
            yield Chunk(
                wait_for_draws(result.draws),
                result.draws.shape[1],
                float(result.sampling_gradients),
            )
            # As for the baselines, later chunks are longer to amortize the call overhead.
            options["num_draws"] = (
                _MIN_DRAW_COUNT if call_count < 4 else max(_MIN_DRAW_COUNT, max_chunk_length)
            )
            result = rhmc.resume(self.target.logdensity, result.state, **options)

    def run_with_callback(
        self, key: Any, initial_positions: np.ndarray, should_stop: IterationCallback
    ) -> None:
        counts = [0]

        def report_round(gradient_count: int, positions: np.ndarray) -> bool:
            counts.append(gradient_count)
            return should_stop(float(counts[-1] - counts[-2]), positions)

        target = self.target
        observe_warmup(key, target.logdensity, target.args, initial_positions, report_round)


class JittedRhmcSampler(RhmcSampler):
    """Compiles warm-up and the first draws as one program, as recommended for repeated fits."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._sample = jax.jit(self._sample)
