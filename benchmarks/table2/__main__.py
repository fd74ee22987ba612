"""Print measurements of the paper's Table 2, the optimizer comparison and gradient overhead."""

import argparse
import math
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.table2 import gradient_overhead, log_concave, optimizers, strongly_convex

ALPHAS = [1e-1, 1e-2, 1e-3, 1e-4]
WIDTHS = [1, 30]
TOLERANCES = [1e-1, 1e-2, 1e-3]


def format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not math.isfinite(value):
        return "not reached" if math.isinf(value) else "–"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [
        header,
        ["---"] * len(header),
        *([format_cell(value) for value in row] for row in rows),
    ]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def plot_mixing_times(times: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="α", ylabel="total time to reduce KL by a factor of 1,000")
    for name, row in times.items():
        slope = strongly_convex.fit_exponent(ALPHAS, row)
        if math.isfinite(slope):
            style = "x--" if name.startswith("HMC") else "o-"
            axes.loglog(ALPHAS, row, style, label=f"{name} ({slope:.2f})")
    axes.legend(title="dynamics (fitted exponent)", fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plot", metavar="PATH", help="also save a plot of the first table to PATH"
    )
    path = parser.parse_args().plot

    times = strongly_convex.measure_mixing_times(ALPHAS)
    print_table(
        "Total time to reduce KL by a factor of 1,000 on a Gaussian",
        ["Dynamics", *(f"α = {alpha:g}" for alpha in ALPHAS), "Exponent"],
        ([name, *row, strongly_convex.fit_exponent(ALPHAS, row)] for name, row in times.items()),
    )
    if path:
        plot_mixing_times(times, path)
    columns = [
        f"{method}: {column}"
        for method in ("RHMC", "Langevin")
        for column in ("quadrature", "particles", "bound")
    ]
    print_table(
        "Total time until KL < ε on 1/cosh(x/w)",
        ["w", "ε", *columns],
        (row for width in WIDTHS for row in log_concave.measure_mixing_times(width, TOLERANCES)),
    )
    gradient_counts = optimizers.measure_gradient_counts()
    print_table(
        "Gradients to reduce f − f* by a factor of 1e8",
        ["Optimizer", *gradient_counts],
        (
            [method, *(counts.get(method, math.nan) for counts in gradient_counts.values())]
            for method in gradient_counts["quadratic"]
        ),
    )
    print_table(
        "Ratio of computed to required gradients, for 4,096 particles",
        [
            "Iterations",
            *(distribution.__name__ for distribution in gradient_overhead.TIME_DISTRIBUTIONS),
        ],
        (
            [iteration_count, *gradient_overhead.measure_max_overheads(iteration_count).values()]
            for iteration_count in (100, 1000)
        ),
    )


if __name__ == "__main__":
    main()
