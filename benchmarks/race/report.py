"""Tables and plot of the comparison. An improvement factor above 1 favours rhmc_jax."""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.race.results import (
    METRICS,
    RHMC_JIT_NAME,
    RHMC_NAME,
    Metric,
    ResultStore,
    RunRecord,
    is_rhmc_sampler,
)
from benchmarks.targets import TARGET_NAMES

_LEGEND = """\
Values are medians over seeds; the seed count is in parentheses if it is below 3. "failed" marks a
run that crashed or did not reach the tolerance before the timeout. ≤ marks a run too short for its
ESS estimate to converge. The improvement factor is relative to the best baseline, and above 1 when
rhmc is better. Targets on which every baseline failed are excluded from the geometric mean. Import
time, compile time and peak memory are measured once per process, and apply to all of its seeds.
rhmc is the direct call, and rhmc_jit is the same call inside `jax.jit`; each has its own factor."""


class TargetComparison(NamedTuple):
    target: str
    runs: dict[str, list[RunRecord]]
    best_baseline: str | None  # None if every baseline failed.
    # Per rhmc sampler, 0 if it failed; empty if every baseline failed.
    improvement_factors: dict[str, float]

    @property
    def improvement_factor(self) -> float | None:
        return self.improvement_factors.get(RHMC_NAME)


def build_rows(results: ResultStore, metric: Metric) -> list[TargetComparison]:
    targets = _list_targets([run for run in results.runs if run["kind"] == metric.kind])
    return [
        _build_row(target, results.group_by_sampler(metric.kind, target), metric)
        for target in targets
    ]


def _list_targets(runs: list[RunRecord]) -> list[str]:
    return sorted({run["target"] for run in runs}, key=TARGET_NAMES.index)


def _build_row(target: str, runs: dict[str, list[RunRecord]], metric: Metric) -> TargetComparison:
    costs = {name: metric.compute_median_cost(group) for name, group in runs.items()}
    baselines = [name for name in costs if not is_rhmc_sampler(name) and math.isfinite(costs[name])]
    best = min(baselines, key=costs.__getitem__, default=None)
    factors = {name: costs[best] / costs[name] for name in costs if best and is_rhmc_sampler(name)}
    return TargetComparison(target, runs, best, factors)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_cell(metric: Metric, runs: list[RunRecord] | None) -> str:
    if not runs:
        return "–"
    cost = metric.compute_median_cost(runs)
    if not math.isfinite(cost):
        return "failed"
    seed_count_suffix = f" ({len(runs)})" if len(runs) < 3 else ""
    if not metric.higher_is_better:
        return _format_number(cost) + seed_count_suffix
    is_converged = 2 * sum(run.get("settled", False) for run in runs) > len(runs)
    return ("" if is_converged else "≤ ") + _format_number(1 / cost) + seed_count_suffix


def _format_summary(table: list[TargetComparison], rhmc_name: str) -> str:
    factors = [factor for row in table if (factor := row.improvement_factors.get(rhmc_name))]
    failed_targets = [row.target for row in table if row.improvement_factors.get(rhmc_name) == 0]
    text = f"No target has a result from both {rhmc_name} and a baseline."
    if factors:
        mean = _format_number(statistics.geometric_mean(factors))
        minimum = _format_number(min(factors))
        text = (
            f"Geometric mean improvement factor of {rhmc_name}: **{mean}** "
            f"(minimum: {minimum}; targets: {len(factors)})."
        )
    if failed_targets:
        names = ", ".join(failed_targets)
        text += f" Excluded because {rhmc_name} failed where a baseline succeeded: {names}."
    return text


def _format_section(metric: Metric, table: list[TargetComparison]) -> list[str]:
    names = sorted(
        {name for row in table for name in row.runs}, key=lambda n: (not is_rhmc_sampler(n), n)
    )
    rhmc_names = [*filter(is_rhmc_sampler, names)]
    headings = [
        "Target",
        *(f"Improvement factor of {name}" for name in rhmc_names),
        "Best baseline",
        *names,
    ]
    lines = [headings, ["---"] * len(headings)]
    for row in table:
        factor_cells = [
            _format_number(row.improvement_factors[name])
            if name in row.improvement_factors
            else "–"
            for name in rhmc_names
        ]
        cells = [_format_cell(metric, row.runs.get(name)) for name in names]
        lines.append([row.target, *factor_cells, row.best_baseline or "none", *cells])
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return [grid, *(_format_summary(table, name) for name in rhmc_names)]


def format_markdown(results: ResultStore) -> str:
    devices = ", ".join(sorted({run["device"] for run in results.runs if "device" in run}))
    timeouts = ", ".join(f"{timeout:g}" for timeout in sorted({run["cap"] for run in results.runs}))
    parts = ["# Sampler comparison", f"Device: {devices}. Timeout: {timeouts} s.", _LEGEND]
    for key, metric in METRICS.items():
        if table := build_rows(results, metric):
            parts += [f"## ({key}) {metric.title}", *_format_section(metric, table)]
    return "\n\n".join(parts) + "\n"


def save_plot(results: ResultStore, path: Path) -> None:
    """Save a plot to `path`, with one panel per metric and one bar per target."""
    from matplotlib.figure import Figure  # An optional dependency.

    targets = _list_targets(results.runs)
    tables = {m: table for m in METRICS.values() if (table := build_rows(results, m))}
    figure = Figure(figsize=(1.5 + 3 * len(tables), 1.4 + 0.3 * len(targets)), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for panel, (metric, table) in zip(panels, tables.items(), strict=True):
        for row in table:
            row_index, factor = targets.index(row.target), row.improvement_factor or 1
            panel.barh(row_index, factor - 1, left=1, color="tab:blue" if factor > 1 else "tab:red")
            # The jitted call is for repeated fits, so it is plotted only for the time that excludes
            # compilation.
            jit_factor = (
                row.improvement_factors.get(RHMC_JIT_NAME) if metric is METRICS["b"] else None
            )
            if jit_factor:
                panel.plot(jit_factor, row_index, "D", color="black", markersize=3)
            label_position = max(factor, jit_factor or 1, 1)
            panel.text(
                label_position, row_index, f"  {_format_label(row)}", va="center", fontsize=8
            )
        factors = [row.improvement_factor or 1 for row in table]
        low, high = min(1, *factors) / 2, max(2, *factors) * 1.5
        # Leave space for the labels.
        panel.set(xscale="log", xlim=(low, high * (high / low) ** 0.8))
        panel.locator_params(axis="x", numticks=4)
        panel.xaxis.set_major_formatter("{x:,.9g}×")
        panel.tick_params(axis="x", labelsize=8)
        panel.minorticks_off()
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(metric.title, fontsize=10)
    panels[0].set(yticks=range(len(targets)), yticklabels=targets, ylim=(len(targets) - 0.4, -0.6))
    legend = "Bars and numbers: the direct call. ◆: inside jax.jit."
    figure.supxlabel(
        f"Improvement factor of rhmc_jax over the best baseline. {legend}", fontsize=10
    )
    figure.savefig(path, dpi=130)


def _format_label(row: TargetComparison) -> str:
    if row.improvement_factor:
        return f"{_format_number(row.improvement_factor)}× {row.best_baseline}"
    return "rhmc failed" if row.best_baseline else "all baselines failed"
