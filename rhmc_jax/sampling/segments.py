"""The pure functions of the sampling loop: accumulate blocks, and plan the next segment of draws.

Recorded segments come first, until `num_draws` or `target_ess` is reached. Unrecorded ones follow
while the convergence check needs more draws. If that check finds a transient, all the draws count
as warm-up and sampling begins again.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.core.arrays import build_indices, optimization_barrier, xp
from rhmc_jax.core.control import select
from rhmc_jax.core.trees import Layout, Value
from rhmc_jax.diagnostics import convergence, moments
from rhmc_jax.diagnostics.convergence import Report
from rhmc_jax.diagnostics.faults import Faults
from rhmc_jax.kernels.synchronous import EnsembleState, Probes, TransitionCounts, TransitionResult
from rhmc_jax.sampling.state import State

MIN_CHECKED_DRAWS = 32
MAX_RETRIES = 3
_MAX_CHECKED_DRAWS = 512  # at the default `thin`; no segment begins after these
_DRAWS_PER_AUTOCORRELATION_TIME, _MAX_DEFAULT_THIN = 8, 64
_TARGET_ESS_MARGIN = 1.1


class SamplingOptions(NamedTuple):
    num_draws: int  # with `target_ess`, the maximum
    thin: int | None
    target_ess: float | None


class Context(NamedTuple):
    """What is constant during sampling."""

    state: State
    reported_layout: Layout
    options: SamplingOptions
    faults: Faults


class Accumulator(NamedTuple):
    ensemble: EnsembleState
    draw_count: Value
    sums: moments.Sums
    counts: Array  # the rows of `TransitionCounts`
    probes: Probes  # each particle's last blocked proposal, or else its draw of lowest density


class Segment(NamedTuple):
    end: Value  # the `draw_count` at which it ends
    split: Value  # draws before this index count as early in R-hat
    is_recorded: Value
    thin: Value


class Snapshot(NamedTuple):
    ensemble: EnsembleState
    draw_count: Value
    report: Report


class SamplingState(NamedTuple):
    accumulator: Accumulator
    segment: Segment  # the next one; sampling is finished if it is empty
    recorded: Snapshot  # at the end of the recorded draws
    report: Report  # on all the draws
    remaining_retries: Value
    discarded_draws: Value


def _init_accumulator(ensemble: EnsembleState, reported: Array | None) -> Accumulator:
    position, logdensity, _ = ensemble.point.untransformed
    # Without the barrier, XLA would spend seconds folding the report on these zeros.
    sums = optimization_barrier(moments.init_sums(_stack_rows(position, logdensity, reported)))
    counts = xp.stack([xp.zeros_like(logdensity)] * len(TransitionCounts._fields))
    return Accumulator(ensemble, np.int32(0), sums, counts, Probes(position, logdensity))


def init_sampling(context: Context, reported: Array | None, max_retries: Value) -> SamplingState:
    """`reported` holds the postprocessed positions, if the model has a `postprocess_fn`."""
    ensemble, zero = context.state.ensemble, np.int32(0)
    accumulator = _init_accumulator(ensemble, reported)
    segment = _plan_first_segment(context)
    report = _assess(context, accumulator, segment)
    recorded = Snapshot(ensemble, zero, report)
    return SamplingState(accumulator, segment, recorded, report, max_retries, zero)


def accumulate_block(
    total: Accumulator, segment: Segment, result: TransitionResult, reported: Array | None
) -> Accumulator:
    position, logdensity = result.draws.position, result.draws.stats[:, 0]
    index = total.draw_count + build_indices(position, axis=0)
    is_drawn = index < segment.end
    rows = _stack_rows(position, logdensity, reported)
    sums = moments.add_block(total.sums, rows, is_drawn, index >= segment.split)
    # The padding repeats the last draw, so it changes no minimum.
    lowest = xp.take_along_axis(position, logdensity.argmin(axis=0)[None, None], axis=0)[0]
    probes = Probes(lowest, logdensity.min(axis=0))
    is_lower = probes.logdensity < total.probes.logdensity
    probes = select(is_lower & (TransitionCounts(*total.counts).blocked == 0), probes, total.probes)
    probes = select(TransitionCounts(*result.counts).blocked > 0, result.blocked, probes)
    draw_count = total.draw_count + is_drawn.sum(dtype=np.int32)
    return Accumulator(result.ensemble, draw_count, sums, total.counts + result.counts, probes)


def finish_segment(context: Context, state: SamplingState, reported: Value = None) -> SamplingState:
    """Assess the draws so far, and choose the next segment. `reported` is as above."""
    total, segment, max_draws = state.accumulator, state.segment, context.options.num_draws
    count, report = total.draw_count, _assess(context, total, segment)
    recorded = select(segment.is_recorded, Snapshot(total.ensemble, count, report), state.recorded)
    findings = convergence.merge_findings(recorded.report.findings, report.findings)

    is_short = (report.shortfall > 1) & (count < max_draws)
    needs_draws = segment.is_recorded & findings.warmed_up & is_short
    limit = _MAX_CHECKED_DRAWS * -(-_choose_default_thin(context.state) // segment.thin)
    is_undecided = convergence.get_status(report.findings).is_undecided & (count < limit)
    needs_check = ~needs_draws & (is_undecided | (count < MIN_CHECKED_DRAWS))
    # Many draws can reveal a transient that the snapshots of warm-up could not.
    is_transient = findings.warmed_up & (findings.mixing.drifting.any() | findings.trapped.any())
    needs_retry = ~needs_draws & ~needs_check & is_transient & (state.remaining_retries > 0)

    drawn_end = (count * report.shortfall.clip(1, 1e3) * _TARGET_ESS_MARGIN).clip(max=max_draws)
    checked_end = (2 * count).clip(MIN_CHECKED_DRAWS)
    end = xp.where(needs_draws, drawn_end.astype(np.int32), count)
    end, split = select(needs_check, (checked_end, checked_end // 2), (end, segment.split))
    segment = Segment(end, split, needs_draws, segment.thin)
    total = total._replace(sums=select(needs_check, moments.mark_early(total.sums), total.sums))
    cleared = _init_accumulator(total.ensemble, reported)  # centered after the transient
    total, segment = select(needs_retry, (cleared, _plan_first_segment(context)), (total, segment))
    retry_count = needs_retry.astype(np.int32)
    counters = (state.remaining_retries - retry_count, state.discarded_draws + count * retry_count)
    return SamplingState(total, segment, recorded, report, *counters)


def _choose_default_thin(state: State) -> Array:
    thin = xp.ceil(state.autocorrelation_time / _DRAWS_PER_AUTOCORRELATION_TIME)
    # A run that failed warm-up is not worth thinning.
    return xp.where(state.warmed_up, thin.clip(1, _MAX_DEFAULT_THIN), 1).astype(np.int32)


def _plan_first_segment(context: Context) -> Segment:
    num_draws, thin, target_ess = context.options
    end = num_draws if target_ess is None else xp.minimum(num_draws, MIN_CHECKED_DRAWS)
    interval = _choose_default_thin(context.state) if thin is None else xp.asarray(thin, np.int32)
    end = xp.asarray(end, np.int32)
    return Segment(end, end.clip(MIN_CHECKED_DRAWS) // 2, np.True_, interval)


def _stack_rows(position: Array, logdensity: Array, reported: Array | None) -> Array:
    """The rows whose moments are summed: see `Findings`."""
    rows = [position, logdensity[..., None, :]]
    return xp.concatenate(rows if reported is None else [*rows, reported], axis=-2)


def _assess(context: Context, total: Accumulator, segment: Segment) -> Report:
    state, faults, counts = context.state, context.faults, TransitionCounts(*total.counts)
    start, end = (each.point.untransformed.position for each in (state.ensemble, total.ensemble))
    exponent = context.reported_layout.select_shared(state.layout, faults.tail_exponent, np.inf)
    return convergence.assess_run(
        total.sums,
        counts,
        iteration_count=(total.draw_count * segment.thin).astype(start.dtype),
        is_frozen=(start == end).all(axis=0) | (counts.accepted == 0),
        faults=faults,
        tail_exponent=exponent,
        warmed_up=state.warmed_up,
        widened=state.has_unbounded_scale,
        target_ess=0 if context.options.target_ess is None else context.options.target_ess,
    )
