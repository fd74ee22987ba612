"""Gauss-Newton steps on a nonlinear frame's weights, each coordinate separately.

With Σ an affine frame's covariance, the residual y + Σ·∇log p is constant for the exact frame
wherever the particles are, so a fit need not wait for them to reach regions that only a good frame
opens. To first order its i-th entry is the error in coordinate i alone, however correlated the
coordinates are. So each coordinate's weights solve a small regression of their own.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from rhmc_jax.adaptation import affine_fit, config
from rhmc_jax.core.arrays import build_identity, build_indices, cholesky, invert_lower, matmul, xp
from rhmc_jax.core.control import select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import center_rows
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.affine import Affine
from rhmc_jax.frames.base import pull_back_evaluation
from rhmc_jax.frames.coupling import Conditional, ConditionerWeights
from rhmc_jax.frames.nonlinear import NonlinearFrame
from rhmc_jax.frames.sinh_arcsinh import InverseDerivatives, Jet, SinhArcsinhFrame

_SKEW_COUNT = len(SinhArcsinhFrame._fields)


class OptimizerState(NamedTuple):
    nonlinear: NonlinearFrame
    affine: Affine
    children_affine: Affine  # of the children alone
    is_new: Value  # whether it began from a new structure, rather than from the frame in use
    step_count: Value


class _NormalFit(NamedTuple):
    """The normal distribution that fits best, and what it leaves unexplained."""

    center: Array
    std: Array
    residuals: Array  # in units of `std`
    weights: Array


def step_optimizer(state: OptimizerState, data: Evaluation) -> tuple[OptimizerState, Array]:
    """Return the next state, and whether it is final. `data` is from `join_tail_points`."""
    (standardization, coupling, skew), count = state.nonlinear, len(data.logdensity) // 2
    is_child = coupling.child_mask > 0
    standardized = pull_back_evaluation(standardization, data)
    conditional = coupling.condition(standardized.position)
    uncoupled = conditional.pull_back_evaluation(standardized)
    outer = pull_back_evaluation(skew, uncoupled)

    # Fitted together with the parents, misplaced children would make a long tail look Gaussian,
    # and the frame would exclude a funnel's neck.
    masked = _mask_parents(outer, is_child)
    children_affine, children = _fit_normal(state.children_affine, masked, 1)
    # A parent's score is only as accurate as the fit of its children.
    is_tail_point = build_indices(outer.logdensity) >= count
    tail_error = (is_child * children.residuals**2).sum(axis=0) * is_tail_point
    affine, joint = _fit_normal(state.affine, outer, 1 / (1 + tail_error / config.TAIL_ERROR_SCALE))
    derivatives = skew.differentiate_inverse(uncoupled.position)
    normal = select(is_child, children, joint)
    gram = _regress_scores(conditional, uncoupled.position, derivatives, normal)

    fits_skew = ~state.is_new | (state.step_count >= config.SKEW_DELAY_STEPS)
    skew_mask = xp.ones_like(coupling.child_mask.T) * fits_skew
    mask = xp.concatenate([*coupling.weight_masks, *[skew_mask] * _SKEW_COUNT]).T
    weights = _flatten_weights(state.nonlinear)
    damping = xp.where(state.is_new, *config.COUPLING_DAMPING)
    whitener, gradient = _whiten_gradient(gram, weights, mask, damping)
    update = -config.LEARNING_RATE * xp.nan_to_num(gradient).clip(-1, 1)
    weights += xp.nan_to_num(matmul(update[:, None], whitener)[:, 0])
    nonlinear, step_count = _unflatten_weights(state.nonlinear, weights), state.step_count + 1
    is_small = (update**2).sum(axis=1).max() <= config.MIN_UPDATE_NORM**2
    is_final = (is_small & fits_skew) | (step_count >= config.MAX_FIT_STEPS)
    return OptimizerState(nonlinear, affine, children_affine, state.is_new, step_count), is_final


def refit_affine(frame: Affine, outer: Evaluation, prior: Value = 1) -> tuple[Affine, Array]:
    """Return `frame` refitted to `outer` with robust weights, and those weights."""
    inner = pull_back_evaluation(frame, outer)
    weights = affine_fit.compute_robust_weights(inner, prior)
    frame = affine_fit.refit_frame(frame, outer, inner, weights, config.NONLINEAR_SCALE_RATIO)
    return frame, weights


def _fit_normal(previous: Affine, outer: Evaluation, prior: Value) -> tuple[Affine, _NormalFit]:
    frame, weights = refit_affine(previous, outer, prior)
    inner, std = pull_back_evaluation(frame, outer), frame.marginal_std[:, None]
    center, residuals = center_rows(frame.forward(inner.position + inner.gradient)[0], weights)
    return frame, _NormalFit(center[:, None], std, residuals / std, weights)


def _mask_parents(outer: Evaluation, is_child: Array) -> Evaluation:
    """Replace each parent by a deterministic stand-in for an independent standard normal."""
    rows, columns = (xp.cumsum(xp.ones_like(v)) for v in (outer.position[:, 0], outer.logdensity))
    filler = 2**0.5 * xp.cos(rows[:, None] * columns)
    position, gradient = select(is_child, (outer.position, outer.gradient), (filler, -filler))
    return Evaluation(position, outer.logdensity, gradient)


def _regress_scores(
    conditional: Conditional, u: Array, derivatives: InverseDerivatives, normal: _NormalFit
) -> Array:
    """Each coordinate's Gram matrix of the residual's derivatives by the weights, and of itself."""
    (y, slope, curvature), by_u, by_skew = derivatives
    root = xp.sqrt(normal.weights / xp.sqrt(1 + (normal.residuals / config.HUBER_THRESHOLD) ** 2))
    unit, deviation, variance = root / normal.std, y - normal.center, (normal.std / slope) ** 2
    # The residual is y + std²·(score − curvature/slope)/slope, for the score in u.
    per_slope = (deviation + variance * curvature) / slope

    def differentiate_residual(change: Jet) -> Array:
        return unit * (change.value + per_slope * change.slope - variance * change.curvature)

    by_shift = differentiate_residual(by_u)
    by_scaling = u * by_shift + unit * (deviation - variance * curvature)
    columns = conditional.differentiate_by_weights(by_shift, by_scaling)
    columns += map(differentiate_residual, by_skew)
    table = xp.stack([root, unit * deviation, *columns, root * normal.residuals], axis=1)
    gram = matmul(table, table.mT) * (1 + 3e-5 * build_identity(table.shape[1], table))
    for _ in range(2):  # project out the shift and the scale, which the affine frame absorbs
        gram = gram[:, 1:, 1:] - gram[:, 1:, :1] * (gram[:, :1, 1:] / gram[:, :1, :1])
    return gram


def _whiten_gradient(
    gram: Array, weights: Array, mask: Array, damping: Array
) -> tuple[Array, Array]:
    """Directions that move the particles by one unit, as rows, and the gradient along each.

    Without them a step that suits the bulk of a funnel is a hundred times too long for its neck.
    """
    size = weights.shape[1]
    damping = xp.where(np.arange(size) >= size - _SKEW_COUNT, config.SKEW_DAMPING, damping)
    metric = gram[:, :-1, :-1] * mask[:, None] * mask[..., None]
    whitener = invert_lower(cholesky(metric + xp.diag(damping).astype(metric.dtype)))
    gradient = (gram[:, :-1, -1] + config.WEIGHT_DECAY * weights) * mask
    return whitener, matmul(whitener, gradient[..., None])[..., 0]


def _flatten_weights(frame: NonlinearFrame) -> Array:
    """Everything that is fitted, as a row for each coordinate."""
    return xp.concatenate([*frame.coupling.weights, xp.stack(frame.skew)]).T


def _unflatten_weights(frame: NonlinearFrame, flat: Array) -> NonlinearFrame:
    rows, skew = xp.split(flat.T, [flat.shape[1] - _SKEW_COUNT])
    weights = ConditionerWeights(*xp.split(rows, len(ConditionerWeights._fields)))
    coupling = frame.coupling._replace(weights=weights)
    return frame._replace(coupling=coupling, skew=SinhArcsinhFrame(*skew))
