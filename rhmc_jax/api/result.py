"""What `sample` returns."""

import dataclasses
import html
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation.history import History
from rhmc_jax.api.summary import Summary
from rhmc_jax.core.density import Labels
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.trees import Layout, PyTree, pack
from rhmc_jax.diagnostics.convergence import Findings
from rhmc_jax.diagnostics.messages import Settings, describe_missing_moments, describe_problems
from rhmc_jax.io.buffers import Stats
from rhmc_jax.sampling.state import State

_MAX_ROWS = 20  # of a printed result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Draws, estimates and their convergence check, as a pytree.

    The leaves of `draws` and `stats` have shape (particles, draws, ...); with `keep="moments"`
    both are None. `mean`, `sd`, `mcse` (of the mean), `ess` and `rhat` are shaped like a position;
    the last two are for the worse of the first and the second moment. A mean or an sd that
    the draws cannot estimate is NaN. Gradient counts are per particle, and include every one that
    was computed.
    """

    draws: PyTree
    mean: PyTree
    sd: PyTree
    mcse: PyTree
    ess: PyTree
    rhat: PyTree
    converged: Array
    warmup_gradients: Array
    sampling_gradients: Array
    state: State
    findings: Findings
    stats: Stats | None
    history: History
    layout: Layout  # of a reported position
    labels: Labels | None = None
    settings: Settings = dataclasses.field(default_factory=Settings)

    @property
    def problems(self) -> list[str]:
        """Why the run has not converged; empty if it has. Under `vmap`, by index of the run."""
        converged = np.asarray(self.converged)
        if converged.all():
            return []
        findings = jax.device_get(self.findings)
        context = (self.state.layout, self.layout, self.settings)
        return [
            (f"Run {list(index)}: " if index else "") + problem
            for index in np.ndindex(converged.shape)
            for problem in describe_problems(jax.tree.map(itemgetter(index), findings), *context)
        ]

    def summary(self) -> Summary:
        """A table of the estimates, with a row for each number in a position."""
        if np.ndim(self.converged):
            raise ValueError(
                "This holds many runs; take one with jax.tree.map(lambda v: v[i], ...)."
            )
        columns = {
            name: np.concatenate([np.ravel(leaf) for leaf in pack(getattr(self, name)).numbers])
            for name in ("mean", "sd", "mcse", "ess", "rhat")
        }
        return Summary(self.layout.list_names(), columns)

    def to_arviz(self) -> Any:
        """An ArviZ DataTree, in which each particle is a chain."""
        from rhmc_jax.interop.arviz import to_datatree

        return to_datatree(self)

    def plot(self) -> Any:
        """A Matplotlib figure of the marginals and of how warm-up went."""
        from rhmc_jax.interop.plots import plot_result

        return plot_result(self)

    def __repr__(self) -> str:
        is_array = isinstance(self.converged, Array | np.ndarray | np.bool_)
        if not is_array or is_traced(self.converged):
            return "Result(...)"
        if np.ndim(self.converged):
            return f"Result({np.sum(self.converged)} of {np.size(self.converged)} runs converged)"
        table = self.summary().format_text(_MAX_ROWS)
        return "\n".join([self._format_headline(), table, *self._list_notes()])

    def _repr_html_(self) -> str | None:
        if np.ndim(self.converged):
            return None
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._list_notes())
        return (
            f"<p><b>{self._format_headline()}</b></p>{self.summary().format_html(_MAX_ROWS)}{notes}"
        )

    def _list_notes(self) -> list[str]:
        tails = jax.device_get(self.findings.tails)
        return self.problems or describe_missing_moments(tails, self.layout)

    def _format_headline(self) -> str:
        draws = "" if self.stats is None else f" × {self.stats.logdensity.shape[1]:,} draws"
        return (
            f"{'Converged' if self.converged else 'NOT CONVERGED'}: "
            f"{len(self.findings.frozen):,} particles{draws}; gradients per particle: "
            f"{int(self.warmup_gradients):,} in warm-up, "
            f"{int(self.sampling_gradients):,} in sampling"
        )


class SamplingError(RuntimeError):
    """A run that failed its convergence check. The message gives the causes; see also `result`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        problems = "".join(f"\n- {problem}" for problem in self.result.problems)
        return f"The run has not converged (see this error's .result):{problems}"
