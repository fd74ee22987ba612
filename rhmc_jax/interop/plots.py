"""One figure of a result: its marginals, and its warm-up history."""

import math
from collections.abc import Callable
from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator

from rhmc_jax.api.result import Result
from rhmc_jax.interop.named_arrays import check_unbatched, flatten_by_name

_COLUMNS, _MAX_PANELS = 4, 12
_PANEL_WIDTH, _PANEL_HEIGHT = 2.7, 1.9

Entry = tuple[str, tuple[int, ...]]  # a variable's name, and an index into it
Panels = dict[str, Callable[[Axes], None]]  # by title


def plot_result(result: Result) -> Figure:
    """Plot up to 12 marginals (means and sds if there are no draws) above the warm-up history."""
    check_unbatched(result)
    build_panels = _build_moment_panels if result.draws is None else _build_histogram_panels
    title, panels, total = build_panels(result)
    rows = math.ceil(len(panels) / _COLUMNS)
    size = (_COLUMNS * _PANEL_WIDTH, (rows + 1.6) * _PANEL_HEIGHT)
    figure = plt.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[rows + 0.2, 1.4])
    top = figure.add_subfigure(grid[0])
    top.suptitle(title + (f" ({len(panels)} of {total:,})" if len(panels) < total else ""))
    for panel_index, (name, plot_panel) in enumerate(panels.items(), 1):
        axes = top.add_subplot(rows, min(len(panels), _COLUMNS), panel_index)
        axes.set_title(name, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        plot_panel(axes)
    _plot_warmup(figure.add_subfigure(grid[1]), result)
    if not result.converged:
        figure.suptitle("NOT CONVERGED: see result.problems", color="tab:red", weight="bold")
    return figure


def _build_histogram_panels(result: Result) -> tuple[str, Panels, int]:
    draws = flatten_by_name(result.draws)
    shapes = {name: values.shape[2:] for name, values in draws.items()}
    panels: Panels = {}
    for name, index in _select_entries(shapes, flatten_by_name(result.ess)):
        values = np.moveaxis(draws[name], (0, 1), (-2, -1))[index]
        panels[name + (str(list(index)) if index else "")] = partial(_plot_histogram, values)
    return "Marginals", panels, sum(map(math.prod, shapes.values()))


def _build_moment_panels(result: Result) -> tuple[str, Panels, int]:
    means, sds = flatten_by_name(result.mean), flatten_by_name(result.sd)
    panels: Panels = {
        name: partial(_plot_intervals, means[name].ravel(), sds[name].ravel())
        for name in list(means)[:_MAX_PANELS]
    }
    return "Mean ± 2 sd of each entry", panels, len(means)


def _select_entries(shapes: dict[str, tuple[int, ...]], ess: dict[str, np.ndarray]) -> list[Entry]:
    """Select entries round-robin over the variables, lowest effective sample size first."""
    ranked = []
    for name, shape in shapes.items():
        # The output of a `keep` function has no ESS estimate.
        has_ess = name in ess and ess[name].shape == shape
        scores = np.ravel(ess[name]) if has_ess else np.zeros(math.prod(shape))
        for rank, flat_index in enumerate(np.argsort(scores, kind="stable")[:_MAX_PANELS]):
            ranked.append((rank, (name, tuple(map(int, np.unravel_index(flat_index, shape))))))
    return sorted(entry for _, entry in sorted(ranked)[:_MAX_PANELS])


def _plot_histogram(draws: np.ndarray, axes: Axes) -> None:
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    values = draws[np.isfinite(draws)].astype(float)
    if values.size:
        # A heavy tail would put nearly all draws in one bin.
        low, high = np.quantile(values, [0.001, 0.999])
        padding = 0 if high > low else 0.5 + 0.01 * abs(high)
        axes.hist(values, bins=40, range=(low - padding, high + padding), histtype="stepfilled")


def _plot_intervals(mean: np.ndarray, sd: np.ndarray, axes: Axes) -> None:
    entries, is_sparse = np.arange(len(mean)), len(mean) <= 50
    axes.vlines(entries, mean - 2 * sd, mean + 2 * sd, alpha=0.5)
    axes.plot(entries, mean, ".", markersize=8 if is_sparse else 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True) if len(mean) > 1 else NullLocator())


def _plot_warmup(subfigure: SubFigure, result: Result) -> None:
    history = jax.device_get(result.history)
    # The first row is the initial state, before any step.
    rounds = np.flatnonzero(np.isfinite(history.gradients))[1:]
    if not rounds.size:
        subfigure.suptitle("No warm-up in this run")
        return
    logdensity = history.logdensity[rounds]
    curves = {
        "log density − last": logdensity - logdensity[-1],
        "acceptance": history.acceptance[rounds],
        "step size": history.step_size[rounds],
        "steps in a trajectory": history.num_steps[rounds],
    }
    row = subfigure.subplots(1, len(curves), sharex=True)
    for axes, (title, values) in zip(row, curves.items(), strict=True):
        axes.plot(history.gradients[rounds], values, ".-")
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("gradients per particle")
    row[0].set_yscale("symlog")
    row[1].set_ylim(0, 1.05)
    row[2].set_ylim(0, 1.1 * np.nanmax(curves["step size"]))
    row[3].set_ylim(0, curves["steps in a trajectory"].max() + 1)
    row[3].yaxis.set_major_locator(MaxNLocator(5, integer=True))
    subfigure.suptitle("Warm-up")
