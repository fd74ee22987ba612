"""One seed of one sampler on one target. `record` may be read while the trial is running."""

import contextlib
import resource
import sys
from typing import Any

import jax
import numpy as np

from benchmarks import metrics
from benchmarks.race.samplers import Sampler
from benchmarks.race.timer import Timer
from benchmarks.targets import Target

TOLERANCE = 0.03
_MIN_SAMPLING_SECONDS = 0.5
# Factor by which the draw count must grow between ESS estimates, which can take far longer than
# sampling a chunk.
_ESS_ESTIMATE_GROWTH = 1.05
# With a lower ESS, the minimum over many noisy estimates is biased against samplers with few
# chains.
_MIN_ESS = 10_000


class SpeedTrial:
    """Samples until the moments are within `TOLERANCE` and the ESS converges, or `timeout`."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self.timeout, self.timer = target, timeout, Timer()
        self.record: dict[str, Any] = {"note": "timed out during warm-up"}

    def run_sampler(self, sampler: Sampler, seed: int, chain_count: int) -> None:
        evaluator = metrics.StreamingEvaluator(self.target, chain_count)
        chunk_iterator = sampler.generate_chunks(
            jax.random.key(seed), metrics.draw_initial_positions(seed, chain_count, self.target.dim)
        )
        gradients, last_estimate_draw_count = 0.0, 0
        with contextlib.closing(chunk_iterator):
            while self.timer.run_seconds < self.timeout:
                with self.timer.measure_time():
                    chunk = next(chunk_iterator)
                # The first chunk includes warm-up, so rates exclude it.
                if not evaluator.draw_count:
                    first_chunk_seconds, first_chunk_length = self.timer.run_seconds, chunk.length
                    self.record.update(
                        peak_mb=get_peak_memory_mb(), first_chunk_seconds=first_chunk_seconds
                    )
                else:
                    gradients += chunk.gradients
                with self.timer.lock_device():
                    evaluator.add_draws(chunk.draws, chunk.length)
                self._record_errors(evaluator.compute_errors())
                if evaluator.draw_count > max(
                    first_chunk_length, _ESS_ESTIMATE_GROWTH * last_estimate_draw_count
                ):
                    seconds = self.timer.run_seconds - first_chunk_seconds
                    last_estimate_draw_count = evaluator.draw_count
                    self._record_efficiency(
                        evaluator, evaluator.draw_count - first_chunk_length, seconds, gradients
                    )
                    if seconds > _MIN_SAMPLING_SECONDS and self._is_complete():
                        return

    def _record_errors(self, errors: metrics.MomentErrors) -> None:
        is_accurate = errors.is_within_coarse_tolerance
        self.record.update(
            errors._asdict(),
            right=is_accurate,
            note="" if is_accurate else "moments outside the tolerance",
        )
        if errors.moment_error <= TOLERANCE:
            self.record.setdefault("seconds", self.timer.run_seconds)
        if self.record.get("seconds", np.inf) >= self.timer.run_seconds:
            self.record["compile_seconds"] = self.timer.compile_seconds

    def _record_efficiency(
        self,
        evaluator: metrics.StreamingEvaluator,
        draw_count: int,
        seconds: float,
        gradients: float,
    ) -> None:
        efficiency = evaluator.estimate_efficiency()
        ess_per_step = efficiency.ess_per_draw * evaluator.chain_count
        self.record.update(
            ess=ess_per_step * evaluator.draw_count,
            ess_per_second=ess_per_step * draw_count / seconds,
            cost=efficiency.compute_cost(gradients / draw_count),
            settled=efficiency.is_converged,
        )

    def _is_complete(self) -> bool:
        record = self.record
        return "seconds" in record and record["settled"] and record["ess"] >= _MIN_ESS


class ColdStartTrial:
    """Counts gradients until the ensemble is within the coarse tolerance, or `timeout`."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self.timeout, self.timer = target, timeout, Timer()
        self.record: dict[str, Any] = {
            "note": "stopped before reaching the tolerance",
            "gradients": 0.0,
        }

    def run_sampler(self, sampler: Sampler, seed: int, chain_count: int) -> None:
        initial_positions = metrics.draw_initial_positions(seed, chain_count, self.target.dim)
        with self.timer.measure_time():
            sampler.run_with_callback(
                jax.random.key(seed), initial_positions, self._record_iteration
            )

    def _record_iteration(self, gradients: float, positions: Any) -> bool:
        self.record["gradients"] += gradients
        if metrics.compute_errors(self.target, positions).is_within_coarse_tolerance:
            self.record.update(cold=self.record["gradients"], right=True, note="")
        return "cold" in self.record or self.timer.run_seconds > self.timeout


def get_peak_memory_mb() -> float:
    """Return the accelerator's peak memory, or on a CPU the process's peak resident size."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e6
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6
