"""The comparison's metrics, and the JSON file of run records from which they are computed.

The keys of a record are the file format, which a resumed benchmark reads back. They include:
    kind: The trial type, a value of `--trials`.
    cap: The timeout in seconds, the value of `--cap`.
    right: Whether every mean is within 0.1 sd and every sd within 15% of the reference.
    seconds: Run time until `moment_error` first met the tolerance; absent if it never did.
    settled: Whether the ESS estimate converged.
    cold: Gradients per particle from a cold start until `right` was true.
"""

import json
import math
import threading
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

RunRecord = dict[str, Any]
RHMC_NAME, RHMC_JIT_NAME = "rhmc", "rhmc_jit"
_SKIP_COST_RATIO = 10


class Metric(NamedTuple):
    title: str
    kind: str  # The trial type that produces this metric.
    record_keys: tuple[str, ...]  # The record keys whose values are summed.
    higher_is_better: bool = False

    def compute_cost(self, run: RunRecord) -> float:
        """Return the metric, inverted if higher is better; infinity for a failed run."""
        if not run.get("right") or any(key not in run for key in self.record_keys):
            return math.inf
        value = sum(run[key] for key in self.record_keys)
        return 1 / value if self.higher_is_better else value

    def compute_median_cost(self, runs: list[RunRecord]) -> float:
        return median(map(self.compute_cost, runs))


METRICS = {
    "a": Metric("Effective samples per second", "speed", ("ess_per_second",), True),
    "b": Metric("Seconds to tolerance, compiled", "speed", ("seconds",)),
    "c": Metric(
        "Seconds to tolerance, new process",
        "speed",
        ("import_seconds", "compile_seconds", "seconds"),
    ),
    "d": Metric("Gradients per particle from a cold start", "cold", ("cold",)),
    "e": Metric("Peak memory, MB", "speed", ("peak_mb",)),
}
_SKIP_METRIC_KEYS = {"speed": "ab", "cold": "d"}


def is_rhmc_sampler(sampler: str) -> bool:
    return sampler.partition(":")[0] in (RHMC_NAME, RHMC_JIT_NAME)


def should_skip_remaining_seeds(run: RunRecord, rhmc_medians: dict[str, float]) -> bool:
    """Whether `run` failed or costs at least 10 times each median in `rhmc_medians`."""
    # If the run timed out before reaching the tolerance, the timeout is a lower bound on its
    # seconds.
    run = {"seconds": run["cap"], **run}
    return all(
        METRICS[key].compute_cost(run) >= _SKIP_COST_RATIO * rhmc_cost
        for key, rhmc_cost in rhmc_medians.items()
    )


class ResultStore:
    """All run records, saved to the JSON file at `path` whenever one is added."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.runs: list[RunRecord] = json.loads(path.read_text()) if path.exists() else []

    def add_run(self, run: RunRecord) -> None:
        with self._lock:
            self.runs.append(run)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = self.path.with_suffix(".partial")
            temporary_path.write_text(json.dumps(self.runs, indent=1))
            temporary_path.replace(self.path)

    def remove_runs(self, kind: str, target: str, sampler: str) -> None:
        stale = self.group_by_sampler(kind, target).get(sampler, [])
        with self._lock:
            self.runs = [run for run in self.runs if run not in stale]

    def group_by_sampler(self, kind: str, target: str) -> dict[str, list[RunRecord]]:
        groups: dict[str, list[RunRecord]] = {}
        for run in self.runs:
            if (run["kind"], run["target"]) == (kind, target):
                groups.setdefault(run["sampler"], []).append(run)
        return groups

    def compute_rhmc_medians(self, kind: str, target: str) -> dict[str, float]:
        """Return the direct call's median costs for the metrics in `_SKIP_METRIC_KEYS`."""
        rhmc_runs = self.group_by_sampler(kind, target).get(RHMC_NAME)
        return {
            key: METRICS[key].compute_median_cost(rhmc_runs) if rhmc_runs else math.inf
            for key in _SKIP_METRIC_KEYS[kind]
        }

    def get_pending_seeds(self, kind: str, target: str, sampler: str, seeds: range) -> list[int]:
        runs = self.group_by_sampler(kind, target).get(sampler, [])
        rhmc_medians = self.compute_rhmc_medians(kind, target)
        if (
            len(runs) == 1
            and not is_rhmc_sampler(sampler)
            and should_skip_remaining_seeds(runs[0], rhmc_medians)
        ):
            return []
        return sorted(set(seeds) - {run["seed"] for run in runs})
