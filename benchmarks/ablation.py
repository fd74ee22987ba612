"""Measure how a change to warm-up's thresholds affects gradient counts and convergence.

Each `--set` is one variant of `rhmc_jax.adaptation.config`, such as `MAX_FITS=1`, or several
assignments joined by semicolons. Adaptation must run in NumPy, so use a CPU.
"""

import argparse
import ast
import functools
import json
import runpy
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import rhmc_jax as rhmc
from benchmarks import metrics, reliability
from benchmarks.targets import TARGET_NAMES, MissingDataError, load_target
from benchmarks.targets.data import find_data_file
from rhmc_jax.adaptation import config

POSTERIORDB_NAMES = (
    "GLM_Poisson_Data-GLM_Poisson_model",
    "GLMM_Poisson_data-GLMM_Poisson_model",
    "Rate_4_data-Rate_4_model",
    "arma-arma11",
    "dugongs_data-dugongs_model",
    "gp_pois_regr-gp_regr",
    "kidiq-kidscore_interaction",
    "mesquite-mesquite",
    "rats_data-rats_model",
    "seeds_data-seeds_model",
    "seeds_data-seeds_centered_model",
    "radon_mn-radon_partially_pooled_centered",
)
_SLOW_TARGETS = ("irt", "sparse_german", "volatility")
_MAX_GRADIENTS = 3000  # of warm-up, so that a variant that cannot converge fails quickly

FitFunction = Callable[[int], rhmc.Result]


class Measurement(NamedTuple):
    """Geometric means over the seeds of one case, and a count."""

    warmup_gradients: float
    cost: float  # sampling gradients for each effective sample, up to the number of particles
    unconverged_count: int


def build_target_case(name: str, data_directory: Path | None) -> FitFunction:
    target = load_target(name, data_directory)

    def fit(seed: int) -> rhmc.Result:
        starts = metrics.draw_initial_positions(seed, 512, target.dim)
        options: dict[str, Any] = {"particles": starts, "args": target.args}
        return _sample(jax.random.key(seed), target.logdensity, **options)

    return fit


def build_family_case(index: int) -> FitFunction:
    return lambda seed: reliability.fit_family(index, seed).result


def build_posteriordb_case(name: str, data_directory: Path | None) -> FitFunction:
    """Convert a posterior's PyMC model once, so that the conversion is not repeated in each fit."""
    find = functools.partial(_find_posteriordb_file, data_directory)
    posterior = json.loads(find(f"posteriors/{name}.json").read_text())
    module = runpy.run_path(str(find(f"models/pymc/{posterior['model_name']}.py")))
    with zipfile.ZipFile(find(f"data/data/{posterior['data_name']}.json.zip")) as archive:
        fields = json.loads(archive.read(archive.namelist()[0]))
    data = {key: np.array(v) if isinstance(v, list) else v for key, v in fields.items()}
    from rhmc_jax.interop.pymc import build_adapter

    adapter = build_adapter((module.get("make_model") or module["model"])(data))
    logdensity = jax.jit(adapter.model.logdensity)
    return lambda seed: _sample(jax.random.key(seed), logdensity, adapter.default_position)


def _find_posteriordb_file(data_directory: Path | None, path: str) -> Path:
    return find_data_file(data_directory, f"posteriordb/posterior_database/{path}")


def _sample(*args: Any, **options: Any) -> rhmc.Result:
    return rhmc.sample(*args, num_draws=32, keep="moments", throw=False, **options)


def measure_case(fit: FitFunction, seeds: range) -> Measurement:
    results = [fit(seed) for seed in seeds]
    counts = [
        (r.warmup_gradients, r.sampling_gradients / max(np.nanmin(r.summary().columns["ess"]), 1))
        for r in results
    ]
    warmup_gradients, cost = np.exp(np.log(np.array(counts, float)).mean(axis=0))
    return Measurement(warmup_gradients, cost, sum(not r.converged for r in results))


def parse_variant(text: str) -> dict[str, Any]:
    """Turn `NAME=VALUE;NAME=VALUE` into a dict."""
    assignments = (assignment.split("=") for assignment in text.split(";"))
    values = {name.strip(): ast.literal_eval(value) for name, value in assignments}
    if unknown := [name for name in values if not hasattr(config, name)]:
        raise ValueError(f"rhmc_jax.adaptation.config has no {', '.join(unknown)}")
    return values


def format_row(label: str, baseline: dict[str, Measurement], rows: dict[str, Measurement]) -> str:
    cells = [label]
    for column in range(2):
        ratios = {name: rows[name][column] / baseline[name][column] for name in baseline}
        worst = max(ratios, key=ratios.__getitem__)
        mean = np.exp(np.mean(np.log(list(ratios.values()))))
        cells.append(f"{mean:.2f}, at worst {ratios[worst]:.2f} ({worst})")
    failures = [
        f"{name} × {m.unconverged_count}" for name, m in rows.items() if m.unconverged_count
    ]
    return f"| {' | '.join(cells)} | {', '.join(failures) or 0} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory with posteriordb/")
    parser.add_argument("--set", nargs="+", required=True, metavar="NAME=VALUE", dest="variants")
    suites = ["targets", "reliability", "posteriordb"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--seeds", type=int, default=3, help="for each case")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    variants = {text: parse_variant(text) for text in options.variants}
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    cases: dict[str, FitFunction] = {}
    if "reliability" in options.suites:
        cases |= {f"family {i}": build_family_case(i) for i in range(len(reliability.SETTINGS))}
    for suite, build_case, names in [
        (
            "targets",
            build_target_case,
            [name for name in TARGET_NAMES if name not in _SLOW_TARGETS],
        ),
        ("posteriordb", build_posteriordb_case, list(POSTERIORDB_NAMES)),
    ]:
        for name in names if suite in options.suites else ():
            try:
                cases[name] = build_case(name, options.data)
            except MissingDataError as error:
                print(f"Skipping {name}: {error}")

    print("| Variant | Warm-up gradients | Cost | Not converged |\n|---|---|---|---|")
    baseline: dict[str, Measurement] = {}
    for label, values in {"default": {}, **variants}.items():
        with mock.patch.dict(vars(config), {"MAX_GRADIENTS": _MAX_GRADIENTS} | values):
            rows = {name: measure_case(fit, seeds) for name, fit in cases.items()}
        baseline = baseline or rows
        print(format_row(label, baseline, rows), flush=True)


if __name__ == "__main__":
    main()
