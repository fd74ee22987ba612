"""What burn-in and tuning both do after a round of transitions."""

import numpy as np
from jax import Array

from rhmc_jax.adaptation import affine_fit, config, outliers
from rhmc_jax.adaptation.history import History, record_round
from rhmc_jax.adaptation.schedule import get_round_length
from rhmc_jax.adaptation.stage import WarmupState, update_schedule
from rhmc_jax.core.arrays import dot, xp
from rhmc_jax.core.control import select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import center_rows
from rhmc_jax.frames.base import Point, pull_back_evaluation
from rhmc_jax.kernels.synchronous import TransitionCounts, TransitionRequest, TransitionResult


def request_round(state: WarmupState) -> TransitionRequest:
    thin = get_round_length(state.schedule)
    return TransitionRequest(state.frame, state.ensemble, state.parameters, np.int32(1), thin)


def process_round(
    state: WarmupState, result: TransitionResult, is_burn_in: bool
) -> tuple[WarmupState, Array, Array]:
    """Refit the frame and restart outliers. Also return the weights, and who was restarted."""
    (inner, particles), counts = result.ensemble.point, TransitionCounts(*result.counts)
    ranking = outliers.rank_particles(inner, is_burn_in)
    outer = particles if is_burn_in else state.frame.pull_back_nonlinear(particles)
    max_ratio = config.MAX_SCALE_RATIO[not is_burn_in]
    affine = affine_fit.refit_frame(state.frame.affine, outer, inner, ranking.weights, max_ratio)
    point = Point(pull_back_evaluation(affine, outer), particles)

    gain = inner.logdensity - state.ensemble.point.transformed.logdensity
    evidence = (ranking, counts.accepted > 0, gain, is_burn_in, get_round_length(state.schedule))
    tracked, is_outlier = outliers.update_outliers(state.outliers, *evidence)
    is_donor = ~ranking.is_lagging & (tracked.iterations_unmixed <= config.MAX_UNMIXED_ITERATIONS)
    point, tracked = outliers.replace_particles((point, tracked), is_outlier, is_donor)
    state = _count_round(state, particles, counts, ranking)._replace(
        ensemble=result.ensemble._replace(point=point),
        frame=state.frame._replace(affine=affine),
        outliers=tracked,
        abandoned=select(is_outlier, particles, state.abandoned),
    )
    return state, ranking.weights, is_outlier


def _count_round(
    state: WarmupState, particles: Evaluation, counts: TransitionCounts, ranking: outliers.Ranking
) -> WarmupState:
    schedule, parameters, weights = state.schedule, state.parameters, ranking.weights
    length = get_round_length(schedule)
    gradient_count = schedule.gradient_count + length * parameters.num_steps
    entry = History(
        gradients=gradient_count,
        logdensity=xp.where(weights > 0, particles.logdensity * weights, 0).sum(),
        acceptance=counts.acceptance.mean() / length.clip(1),
        step_size=parameters.step_size * parameters.step_size_multiplier.mean(),
        num_steps=parameters.num_steps,
    )
    min_improvement = config.MIN_IMPROVEMENT * state.layout.size**0.5
    has_improved = ranking.median_logdensity > schedule.best_logdensity + min_improvement
    center, deviations = center_rows(particles.position, weights)
    spread = dot(abs(deviations), weights)
    has_grown = spread > config.UNBOUNDED_GROWTH * schedule.initial_spread
    return update_schedule(
        state._replace(history=record_round(state.history, schedule.round_count, entry)),
        round_count=schedule.round_count + 1,
        iteration_count=schedule.iteration_count + length,
        gradient_count=gradient_count,
        stalled_round_count=xp.where(has_improved, 0, schedule.stalled_round_count + 1),
        best_logdensity=xp.where(has_improved, ranking.median_logdensity, schedule.best_logdensity),
        should_abort=(spread > config.MAX_SPREAD).any()
        | (parameters.step_size < config.MIN_STEP_SIZE),
        has_unbounded_scale=has_grown & (abs(center) < config.UNBOUNDED_MAX_OFFSET * spread),
    )
