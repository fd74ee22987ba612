"""The sampling loop: segments of draws with frozen tuning, in blocks of one compiled call each."""

from typing import Any, NamedTuple

from jax import Array

from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.trees import Value
from rhmc_jax.diagnostics import convergence, faults
from rhmc_jax.diagnostics.convergence import Findings
from rhmc_jax.diagnostics.moments import Estimates
from rhmc_jax.kernels.synchronous import TransitionRequest
from rhmc_jax.sampling import segments
from rhmc_jax.sampling.callbacks import Monitor, Writer
from rhmc_jax.sampling.fallback import NumericsChecker
from rhmc_jax.sampling.segments import MIN_CHECKED_DRAWS, SamplingOptions
from rhmc_jax.sampling.state import State


class SamplingOutput(NamedTuple):
    state: State
    buffers: Any
    estimates: Estimates
    findings: Findings
    converged: Array
    gradient_count: Value
    discarded_gradient_count: Value  # of draws that were repeated


def run_sampling(
    executor: Executor,
    state: State,
    options: SamplingOptions,
    max_retries: Value,
    writer: Writer | None,
    monitor: Monitor,
    checker: NumericsChecker,
) -> SamplingOutput:
    """Draw from `state`, as `segments` describes. Without a `writer`, only moments are kept."""
    point, parameters = state.ensemble.point, state.parameters
    step_size = parameters.step_size
    positions = executor.call(faults.perturb_positions, state.frame, point, step_size)
    nearby = executor.evaluate(positions)
    found = executor.call(faults.find_faults, state.layout, point, nearby, step_size)
    context = segments.Context(state, executor.density.reported_layout, options, found)

    def run_segment(carry: Any) -> Any:
        sampling, buffers = carry
        segment, thin = sampling.segment, sampling.segment.thin
        if writer and options.target_ess and segment.is_recorded:  # never under a transformation
            buffers = writer.resize(buffers, int(segment.end))

        def run_block(carry: Any) -> Any:
            total, buffers = carry
            num_draws = (segment.end - total.draw_count).clip(max=executor.block_length)
            request = TransitionRequest(state.frame, total.ensemble, parameters, num_draws, thin)
            result = executor.run_transitions(request, record=True)
            reported = executor.postprocess(position := result.draws.position)
            if writer:
                block = result.draws._replace(position=position if reported is None else reported)
                buffers = writer.write(buffers, block, total.draw_count)
            total = executor.call(segments.accumulate_block, total, segment, result, reported)
            monitor.show_progress("sampling", total.draw_count, segment.end)
            return total, buffers

        def has_block(carry: Any) -> Value:
            return not monitor.is_interrupted and carry[0].draw_count < segment.end

        total, buffers = executor.run_loop(has_block, run_block, (sampling.accumulator, buffers))
        sampling = sampling._replace(accumulator=total)
        reported = executor.postprocess(total.ensemble.point.untransformed.position)
        return executor.call(segments.finish_segment, context, sampling, reported), buffers

    def has_segment(carry: Any) -> Value:
        return not monitor.is_interrupted and carry[0].accumulator.draw_count < carry[0].segment.end

    reported = executor.postprocess(point.untransformed.position)
    length = min(options.num_draws, MIN_CHECKED_DRAWS) if options.target_ess else options.num_draws

    def init_carry() -> Any:  # not a variable, which would keep the initial sums in memory
        sampling = executor.call(segments.init_sampling, context, reported, max_retries)
        return sampling, writer and writer.resize(None, length)

    sampling, buffers = executor.run_loop(has_segment, run_segment, init_carry())
    if writer and monitor.is_interrupted:
        buffers = writer.resize(buffers, int(sampling.recorded.draw_count))
    total, reports = sampling.accumulator, (sampling.recorded.report, sampling.report)
    particles = total.ensemble.point.untransformed
    numerics = checker.check_sampling(particles, total.probes, sampling.report.blocked_rate)
    summary = executor.call(convergence.conclude_run, *reports, numerics, monitor.is_interrupted)
    if executor.sharding.mesh is not None:  # every process needs all of it
        summary = executor.call(ParticleSharding.replicate, executor.sharding, summary)
    cost = sampling.segment.thin * state.parameters.num_steps
    state = state._replace(ensemble=sampling.recorded.ensemble)
    gradient_counts = (1 + total.draw_count * cost, sampling.discarded_draws * cost)
    return SamplingOutput(state, buffers, *summary, *gradient_counts)
