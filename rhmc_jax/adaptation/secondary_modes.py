"""The last stage: look for a second mode where the restarted particles were heading.

In a frame fitted to one mode, progress towards another can be so slow that its particles look like
outliers. So a normal distribution is fitted to their abandoned positions, and then to its own
draws. If that finds a mode, particles move there, so that the convergence check sees it.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.adaptation import affine_fit, config, outliers
from rhmc_jax.adaptation.schedule import is_mode_search_due
from rhmc_jax.adaptation.stage import Stage, WarmupState, update_schedule
from rhmc_jax.core.arrays import build_indices, dot, matmul, xp
from rhmc_jax.core.control import select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import estimate_quantile
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.affine import Affine
from rhmc_jax.frames.base import pull_back_evaluation


class ModeSearchState(NamedTuple):
    warmup: WarmupState
    candidates: Evaluation
    frame: Affine  # fitted to the candidates
    proposals: Array
    step_count: Value
    mass_deficit: Value  # nats by which the mass here seems less than the ensemble's
    is_finished: Value = np.False_
    is_found: Value = np.False_


def _init(warmup: WarmupState) -> ModeSearchState:
    abandoned, positions = warmup.abandoned, warmup.ensemble.point.untransformed.position
    frame, midpoints = (
        affine_fit.build_identity_frame(positions),
        (abandoned.position + positions) / 2,
    )
    unknown = warmup.layout.dtype.type(np.inf)
    return ModeSearchState(warmup, abandoned, frame, midpoints, np.int32(0), unknown)


def _update(state: ModeSearchState, drawn: Evaluation) -> ModeSearchState:
    is_first = state.step_count == 0
    state = select(is_first, _choose_candidates(state, drawn), _move_candidates(state, drawn))
    frame, proposals = _propose(state.warmup, state.frame, state.candidates)
    return state._replace(frame=frame, proposals=proposals, step_count=state.step_count + 1)


def _choose_candidates(state: ModeSearchState, midpoints: Evaluation) -> ModeSearchState:
    """Drop the points in the ensemble's own basin or far down a slope, which distort the fit."""
    logdensity, particles = state.candidates.logdensity, state.warmup.ensemble.point.untransformed
    has_barrier = xp.isfinite(logdensity) & ~(midpoints.logdensity >= logdensity)  # or NaN
    logdensity = xp.where(has_barrier | ~has_barrier.any(), logdensity, -np.inf)
    deficit = estimate_quantile(particles.logdensity, 0.5) - logdensity
    limit = config.MAX_CANDIDATE_DEFICIT_RATIO * xp.maximum(deficit.min(), state.warmup.layout.size)
    candidates = outliers.replace_particles(state.candidates, deficit >= limit, deficit < limit)
    return state._replace(candidates=candidates)


def _propose(warmup: WarmupState, frame: Affine, candidates: Evaluation) -> tuple[Affine, Array]:
    """Refit `frame`, and center an image of the ensemble on the mode that it predicts."""
    inner = pull_back_evaluation(frame, candidates)
    weights = outliers.rank_particles(inner, True).weights
    frame = affine_fit.refit_frame(frame, candidates, inner, weights, config.MAX_SCALE_RATIO[0])
    inner = pull_back_evaluation(frame, candidates)
    mode = dot(inner.position + inner.gradient, weights)
    return frame, frame.forward(mode[:, None] + warmup.ensemble.point.transformed.position)[0]


def _move_candidates(state: ModeSearchState, drawn: Evaluation) -> ModeSearchState:
    warmup, particles = state.warmup, state.warmup.ensemble.point.transformed
    affine, nonlinear, is_nonlinear = warmup.frame
    # The draws are an image of the ensemble, so the entropy cancels from the ratio of the masses.
    log_volume = affine.log_det_jacobian - state.frame.log_det_jacobian
    if nonlinear is not None:
        log_volume += is_nonlinear * nonlinear.standardization.log_det_jacobian
    logdensity = xp.where(drawn.is_finite, drawn.logdensity, -np.inf)
    deficit = estimate_quantile(particles.logdensity - logdensity, 0.5) + log_volume
    is_kept = logdensity > state.candidates.logdensity - config.MAX_CANDIDATE_LOSS
    candidates, count = select(is_kept, drawn, state.candidates), state.step_count

    has_mass = deficit <= config.MAX_MODE_DEFICIT
    has_gained = deficit < (1 - config.MIN_MODE_PROGRESS) * state.mass_deficit
    can_improve = (has_mass | has_gained | (count == 1)) & (count < config.MAX_MODE_SEARCH_STEPS)
    is_separate = _are_separate(particles.position, warmup.frame.inverse(candidates.position))
    is_mode = has_mass & _surround_mode(pull_back_evaluation(state.frame, candidates))
    flags = (is_mode | ~(is_separate & can_improve), is_mode & is_separate)
    return ModeSearchState(warmup, candidates, state.frame, state.proposals, count, deficit, *flags)


def _surround_mode(points: Evaluation) -> Array:
    """Whether the scores cancel. A heavy tail has mass too, but there they all point one way."""
    dim, count = points.position.shape
    mean_score = dot(points.gradient, affine_fit.compute_robust_weights(points))
    return (mean_score**2).sum() < 1 + 2 * dim / count


def _are_separate(ensemble: Array, others: Array) -> Array:
    center, (level, ratio) = ensemble.mean(axis=1, keepdims=True), config.MODE_SEPARATION
    direction = estimate_quantile(others - center, 0.5)
    nearest = estimate_quantile(matmul(direction, others - center), level)
    return nearest > ratio * matmul(direction, ensemble - center).max()


def _finalize(state: ModeSearchState) -> WarmupState:
    warmup, logdensity = state.warmup, state.candidates.logdensity
    should_move = state.is_found & (build_indices(logdensity) % config.MODE_PARTICLE_PERIOD == 0)
    point = select(should_move, warmup.frame.build_point(state.candidates), warmup.ensemble.point)
    warmup = warmup._replace(
        ensemble=warmup.ensemble._replace(point=point),
        abandoned=warmup.abandoned._replace(logdensity=xp.full_like(logdensity, -np.inf)),
    )
    return update_schedule(warmup, gradient_count=warmup.schedule.gradient_count + state.step_count)


STAGE = Stage(
    is_mode_search_due,
    lambda state: state.proposals,
    _update,
    lambda state: state.is_finished,
    _init,
    _finalize,
)
