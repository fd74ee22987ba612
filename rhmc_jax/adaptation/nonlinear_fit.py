"""The stage that fits a nonlinear frame, and adopts it if it scores better than the one in use.

Its steps score the frame in use, optimize a candidate, and score the candidate. Each evaluates the
density at new tail training points.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation import affine_fit, config, gauss_newton, structure, tail_points, tuning
from rhmc_jax.adaptation.schedule import is_nonlinear_fit_due
from rhmc_jax.adaptation.stage import Stage, WarmupState, update_schedule
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.control import apply_if, select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import center_rows, subsample_particles
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.affine import Affine
from rhmc_jax.frames.base import pull_back_evaluation
from rhmc_jax.frames.nonlinear import NonlinearFrame

_SCORE_CURRENT, _OPTIMIZE, _SCORE_CANDIDATE, _FINISHED = np.arange(4, dtype=np.int32)


class FitScore(NamedTuple):
    affine: Affine  # refitted inside the nonlinear frame
    fisher_divergence: Value  # at the particles
    tail_excess_loss: Value  # of the children, once the tail training points count too

    @property
    def has_poor_tails(self) -> Value:
        """The better the bulk fits, the longer the steps, and the less the tails may be off."""
        return self.tail_excess_loss > self.fisher_divergence.clip(*config.TAIL_LOSS_RANGE)


class NonlinearFitState(NamedTuple):
    warmup: WarmupState
    particles: Evaluation  # a subsample
    optimizer: gauss_newton.OptimizerState
    current: FitScore
    candidate: FitScore
    phase: Value
    evaluation_count: Value


def score_frame(nonlinear: NonlinearFrame, affine: Affine, data: Evaluation) -> FitScore:
    """`data` holds particles, then as many tail training points."""
    outer = pull_back_evaluation(nonlinear, data)
    bulk = jax.tree.map(lambda v: v[..., : v.shape[-1] // 2], outer)
    affine = gauss_newton.refit_affine(affine, bulk)[0]
    near, far = (_compute_fisher_divergence(pull_back_evaluation(affine, e)) for e in (bulk, outer))
    return FitScore(affine, near.sum(), ((far - near) * nonlinear.coupling.child_mask.T).sum())


def _compute_fisher_divergence(particles: Evaluation) -> Array:
    """log(1 + the divergence that the best scaling leaves), for each coordinate."""
    weights = affine_fit.compute_robust_weights(particles)
    z, g = (center_rows(v, weights)[1] for v in (particles.position, particles.gradient))
    zz, gg, zg = ((u * weights * v).sum(axis=1) for u, v in [(z, z), (g, g), (z, g)])
    return xp.log1p(xp.sqrt(zz * gg) + zg)


def _init(warmup: WarmupState) -> NonlinearFitState:
    particles, (affine, nonlinear, is_nonlinear) = warmup.ensemble.point.untransformed, warmup.frame
    assert nonlinear is not None
    guess, is_found = structure.guess_nonlinear_frame(particles)
    # Later structure searches have a better ensemble, so every other one is tried.
    has_changed = (guess.coupling.child_mask != nonlinear.coupling.child_mask).any()
    is_new = ~is_nonlinear | (has_changed & (warmup.schedule.remaining_fits % 2 == 1))
    identity = affine_fit.build_identity_frame(particles.position)
    start = select(is_new, (guess, identity), (nonlinear, affine))
    unscored = FitScore(affine, *np.full(2, np.nan, warmup.layout.dtype))
    return NonlinearFitState(
        warmup,
        jax.tree.map(lambda v: subsample_particles(v, config.MAX_FIT_PARTICLES), particles),
        gauss_newton.OptimizerState(*start, start[1], is_new, np.int32(0)),
        unscored,
        unscored,
        xp.where(is_found | is_nonlinear, _SCORE_CURRENT, _FINISHED),
        np.int32(0),
    )


def _get_frames(state: NonlinearFitState) -> tuple[Any, Any]:
    affine, nonlinear, _ = state.warmup.frame
    return select(state.phase == _SCORE_CURRENT, (nonlinear, affine), state.optimizer[:2])


def _request(state: NonlinearFitState) -> Array:
    frame, step_count = _get_frames(state)[0], state.optimizer.step_count
    return tail_points.place_tail_points(frame, state.particles.position, step_count)


def _update(state: NonlinearFitState, tails: Evaluation) -> NonlinearFitState:
    data = tail_points.join_tail_points(state.particles, tails)

    def optimize(state: NonlinearFitState) -> NonlinearFitState:
        optimizer, is_converged = gauss_newton.step_optimizer(state.optimizer, data)
        phase = xp.where(is_converged, _SCORE_CANDIDATE, _OPTIMIZE)
        return state._replace(optimizer=optimizer, phase=phase)

    def score(state: NonlinearFitState) -> NonlinearFitState:
        new, is_first = score_frame(*_get_frames(state), data), state.phase == _SCORE_CURRENT
        should_fit = is_first & (
            new.has_poor_tails | ~(new.fisher_divergence <= config.NEGLIGIBLE_LOSS)
        )
        phase = xp.where(should_fit, _OPTIMIZE, _FINISHED)
        current = select(is_first, new, state.current)
        return state._replace(current=current, candidate=new, phase=phase)

    is_optimizing = state.phase == _OPTIMIZE
    state = apply_if(is_optimizing, optimize, apply_if(~is_optimizing, score, state))
    return state._replace(evaluation_count=state.evaluation_count + 1)


def _finalize(state: NonlinearFitState) -> WarmupState:
    warmup, is_new, has_tried = state.warmup, state.optimizer.is_new, state.optimizer.step_count > 0
    was_nonlinear, remaining = warmup.frame.is_nonlinear, warmup.schedule.remaining_fits - 1
    fit_count = config.MAX_FITS - remaining
    frame = AdaptedFrame(state.candidate.affine, state.optimizer.nonlinear, np.True_)
    point = frame.build_point(warmup.ensemble.point.untransformed)
    weight, scores = config.TAIL_LOSS_WEIGHT * was_nonlinear, (state.current, state.candidate)
    old, new = (score.fisher_divergence + weight * score.tail_excess_loss for score in scores)
    gain, is_finite = 1 - new / old, xp.isfinite(point.transformed.gradient).all()
    is_better = has_tried & is_finite & (gain > xp.where(is_new, *config.MIN_GAIN))
    # Fitting goes on while it gains or trajectories stay long. A new structure gets a retry.
    has_gained = is_better & (gain > config.MIN_REFIT_GAIN) & (old - new > config.NEGLIGIBLE_LOSS)
    is_early = is_new & (was_nonlinear | (fit_count == 1))
    needs_tails = state.candidate.has_poor_tails & (fit_count < config.MAX_TAIL_FITS)
    is_slow = warmup.parameters.num_steps >= config.LONG_TRAJECTORY_STEPS
    should_refit = has_gained | (has_tried & (is_early | (was_nonlinear & (is_slow | needs_tails))))

    adopted = warmup._replace(frame=frame, ensemble=warmup.ensemble._replace(point=point))
    warmup = select(is_better, tuning.begin_tuning(adopted, warmup.scales.step_limit), warmup)
    fraction = len(state.particles.logdensity) / len(point.transformed.logdensity)
    return update_schedule(
        warmup,
        gradient_count=warmup.schedule.gradient_count
        + xp.ceil(fraction * state.evaluation_count).astype(np.int32),
        remaining_fits=remaining * should_refit,
        last_fit_round=warmup.schedule.round_count,
    )


STAGE = Stage(
    is_nonlinear_fit_due,
    _request,
    _update,
    lambda state: state.phase == _FINISHED,
    _init,
    _finalize,
    is_applicable=lambda warmup: warmup.frame.nonlinear is not None,
)
