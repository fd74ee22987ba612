"""Compare rhmc_jax with baseline samplers, and write JSON, a Markdown table and a plot.

Runs already in the results file are kept, so an interrupted benchmark resumes where it stopped.
"""

import argparse
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.race import report, samplers
from benchmarks.race.results import METRICS, ResultStore, RunRecord, is_rhmc_sampler
from benchmarks.targets import TARGET_NAMES, MissingDataError, load_target
from rhmc_jax.compiling import GPU_OPTIONS

_FULL_DEFAULTS = {
    "targets": [n for n in TARGET_NAMES if n not in ("irt", "volatility")],
    "seeds": 3,
    "cap": 30.0,
}
_QUICK_DEFAULTS = {"targets": ["german", "eight_schools", "banana"], "seeds": 1, "cap": 5.0}
_WORKER_COMMAND = (sys.executable, "-m", "benchmarks.race.worker")


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--data", type=Path, help="directory that contains posteriordb/ and german_credit/"
    )
    add_argument(
        "--out",
        type=Path,
        default=Path("race.json"),
        help="JSON results file; the .md and .png reports use the same stem",
    )
    add_argument(
        "--quick", action="store_true", help="three targets, one seed and a timeout of 5 s"
    )
    add_argument(
        "--targets", nargs="+", choices=TARGET_NAMES, help="default: all but irt and volatility"
    )
    add_argument(
        "--samplers",
        nargs="+",
        default=list(samplers.SAMPLER_SPECS),
        help=f"any of {', '.join(samplers.SAMPLER_SPECS)}; NAME:N runs one with N chains",
    )
    add_argument(
        "--trials",
        nargs="*",
        choices=("speed", "cold"),
        default=("speed", "cold"),
        help="speed requires an idle machine; cold counts gradients from a cold start; "
        "with no value, only the report is written",
    )
    add_argument(
        "--seeds",
        type=int,
        help="number of seeds (default: 3); a baseline over 10 times worse runs only one",
    )
    add_argument("--first-seed", type=int, default=0, help="first of the consecutive seeds")
    add_argument(
        "--cap", type=float, help="timeout per run in seconds, excluding compilation (default: 30)"
    )
    add_argument(
        "--jobs",
        type=int,
        default=1,
        help="concurrent targets, for a GPU host with idle cores; timed runs are serialized",
    )
    add_argument(
        "--rerun", action="store_true", help="replace the selected runs in the results file"
    )
    parser.set_defaults(**(_QUICK_DEFAULTS if parser.parse_args(argv).quick else _FULL_DEFAULTS))
    options = parser.parse_args(argv)
    if min(options.seeds, options.cap, options.jobs) <= 0:
        parser.error("--seeds, --cap and --jobs must be positive")
    if options.first_seed < 0:
        parser.error("--first-seed must not be negative")
    try:
        for name in options.samplers:
            samplers.parse_sampler_name(name)
    except ValueError as error:
        parser.error(str(error))
    return options


def _has_data(target: str, data_directory: Path | None) -> bool:
    try:
        load_target(target, data_directory)
    except MissingDataError as error:
        print(f"skipping {target}: {error}")
        return False
    return True


def _can_run(sampler: str) -> bool:
    spec, _ = samplers.parse_sampler_name(sampler)
    if importlib.util.find_spec(spec.package) is None:
        print(f"skipping {sampler}: requires the package {spec.package}")
    elif spec.cpu_only and _query_backend() != "cpu":
        print(f"skipping {sampler}: runs on the CPU only")
    else:
        return True
    return False


def _query_backend() -> str:
    # Query a subprocess, so that this process allocates no accelerator memory.
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(command, text=True).strip()


def _record_run(results: ResultStore, run: RunRecord) -> None:
    results.add_run(run)
    scores = [
        f"({key}) {cost ** (-1 if metric.higher_is_better else 1):.4g}"
        for key, metric in METRICS.items()
        if (cost := metric.compute_cost(run)) < float("inf")
    ]
    print(run["target"], run["sampler"], f"seed {run['seed']}:", *scores, run["note"], flush=True)


def _run_worker(results: ResultStore, job: RunRecord) -> None:
    """Run a worker and record each seed's result. A crash is recorded for the unfinished seed."""
    command = [*_WORKER_COMMAND, json.dumps({**job, "start_time": time.time()})]
    seeds, repository_root = list(job["seeds"]), Path(__file__).parents[2]
    # All samplers use rhmc_jax's GPU compiler options, unless XLA_FLAGS is set.
    flags = " ".join(f"--{name}={value}" for name, value in GPU_OPTIONS.items())
    memory_fraction = str(job["memory_fraction"])
    env = {"XLA_FLAGS": flags, **os.environ, "XLA_PYTHON_CLIENT_MEM_FRACTION": memory_fraction}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, cwd=repository_root, env=env
        ) as worker:
            for line in worker.stdout or ():
                _record_run(results, json.loads(line))
                seeds.pop(0)
        if worker.returncode == -signal.SIGINT:
            raise InterruptedError  # Ctrl-C must not be recorded as a sampler failure.
        if worker.returncode and seeds:
            log.seek(0)
            run = {key: job[key] for key in ("kind", "target", "sampler", "cap")}
            note = f"failed with status {worker.returncode}: {log.read()[-1000:]}"
            _record_run(results, {**run, "seed": seeds[0], "note": note})


def run_benchmarks(options: argparse.Namespace, results: ResultStore) -> None:
    """Run each trial selected by `options` that is not yet in `results`."""
    targets = [name for name in options.targets if _has_data(name, options.data)]
    sampler_names = [name for name in options.samplers if _can_run(name)]
    cold_start_samplers = [
        name
        for name, spec in samplers.SAMPLER_SPECS.items()
        if spec.supports_cold_start and name in sampler_names
    ]
    data_directory = options.data and str(options.data.resolve())
    job_defaults = {
        "cap": options.cap,
        "data_directory": data_directory,
        "memory_fraction": 0.75 / options.jobs,
    }
    all_seeds = range(options.first_seed, options.first_seed + options.seeds)

    def run_target(kind: str, target: str) -> None:
        for sampler in sampler_names if kind == "speed" else cold_start_samplers:
            if options.rerun:
                results.remove_runs(kind, target, sampler)
            job = {**job_defaults, "kind": kind, "target": target, "sampler": sampler}
            while seeds := results.get_pending_seeds(kind, target, sampler, all_seeds):
                is_first_baseline_seed = not is_rhmc_sampler(sampler) and seeds[0] == all_seeds[0]
                rhmc_medians = (
                    results.compute_rhmc_medians(kind, target) if is_first_baseline_seed else None
                )
                _run_worker(results, {**job, "seeds": seeds, "rhmc_medians": rhmc_medians})

    with ThreadPool(options.jobs) as pool:
        pool.starmap(run_target, itertools.product(options.trials, targets), chunksize=1)


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    results = ResultStore(options.out)
    run_benchmarks(options, results)
    if results.runs:
        markdown = report.format_markdown(results)
        options.out.with_suffix(".md").write_text(markdown)
        print(markdown)
        report.save_plot(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
