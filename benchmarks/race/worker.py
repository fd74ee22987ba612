"""Worker process that runs one sampler on one target, and prints a JSON line per seed."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import metrics
from benchmarks.race import samplers
from benchmarks.race.results import RunRecord, should_skip_remaining_seeds
from benchmarks.race.trials import ColdStartTrial, SpeedTrial
from benchmarks.targets import load_target

_COMPILE_TIMEOUT_SECONDS = 180.0
# A trial checks its timeout between chunks. After this multiple of the timeout, the watchdog
# terminates one that is blocked in compiled code.
_WATCHDOG_TIMEOUT_FACTOR = 1.2


def run_job(job: dict[str, Any]) -> None:
    """Run the trials of `job`, the dictionary that the parent process passes as JSON."""
    spec, chain_count = samplers.parse_sampler_name(job["sampler"])
    jax.config.update("jax_enable_compilation_cache", False)
    for name, value in spec.jax_config.items():
        jax.config.update(name, value)
    # The default matmul precision on accelerators is below float32.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    np.seterr(all="ignore")

    load_start_time = time.time()
    target = load_target(job["target"], job["data_directory"] and Path(job["data_directory"]))
    load_seconds = time.time() - load_start_time
    sampler = spec.build_sampler(target)
    chain_count = (
        metrics.COLD_START_PARTICLE_COUNT
        if job["kind"] == "cold"
        else chain_count or sampler.chain_count
    )
    device = jax.devices()[0].device_kind
    common_fields = {key: job[key] for key in ("kind", "target", "sampler", "cap")}
    common_fields.update(
        chains=chain_count,
        device=device,
        import_seconds=time.time() - job["start_time"] - load_seconds,
    )

    for seed in job["seeds"]:
        trial = (ColdStartTrial if job["kind"] == "cold" else SpeedTrial)(target, job["cap"])
        run = _run_trial(trial, sampler, {**common_fields, "seed": seed})
        if seed == job["seeds"][0]:
            # Later seeds reuse this compilation, and report its time and peak memory.
            common_fields.update(
                {key: run[key] for key in ("compile_seconds", "peak_mb") if key in run}
            )
            if job["rhmc_medians"] and should_skip_remaining_seeds(run, job["rhmc_medians"]):
                return


def _run_trial(
    trial: SpeedTrial | ColdStartTrial, sampler: samplers.Sampler, common_fields: RunRecord
) -> RunRecord:
    def print_record() -> RunRecord:
        run = {**trial.record, **common_fields}
        if "compile_seconds" in common_fields:  # Nonzero if a sampler recompiles on every call.
            run["recompile_seconds"] = trial.timer.compile_seconds
        print(json.dumps(run), flush=True)
        return run

    trial_finished = threading.Event()
    watchdog = threading.Thread(
        target=_enforce_timeouts, args=(trial, trial_finished, print_record)
    )
    watchdog.start()
    try:
        with trial.timer.count_imports_as_compilation():
            trial.run_sampler(sampler, common_fields["seed"], common_fields["chains"])
    finally:
        trial_finished.set()
        watchdog.join()
    return print_record()


def _enforce_timeouts(
    trial: SpeedTrial | ColdStartTrial,
    trial_finished: threading.Event,
    print_record: Callable[[], RunRecord],
) -> None:
    while not trial_finished.wait(0.1):
        if (
            trial.timer.run_seconds > _WATCHDOG_TIMEOUT_FACTOR * trial.timeout
            or trial.timer.compile_seconds > _COMPILE_TIMEOUT_SECONDS
        ):
            print_record()
            os._exit(0)  # Compiled code cannot be interrupted by an exception.


if __name__ == "__main__":
    run_job(json.loads(sys.argv[1]))
