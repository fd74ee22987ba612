"""Training points in the tails, which fit a nonlinear frame before any particle can get there."""

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import build_indices, optimization_barrier, xp
from rhmc_jax.core.control import select
from rhmc_jax.core.density import Evaluation
from rhmc_jax.frames.nonlinear import NonlinearFrame


def place_tail_points(frame: NonlinearFrame, positions: Array, step_index: Array) -> Array:
    """Combine one particle's parents, moved outwards, with another's standardized children.

    Every other point moves along a single parent, as far as the priority of that tail allows.
    """
    y, is_parent = frame.inverse(positions), 1 - frame.coupling.child_mask
    center = y.mean(axis=1, keepdims=True)
    # Fused with what follows, a roll by a traced amount makes a slow kernel.
    offset = optimization_barrier(xp.roll(y, 1 + step_index, axis=1)) - center
    size = abs(offset) * is_parent
    size /= 1.25 * size.mean(axis=1, keepdims=True) + np.finfo(size.dtype).tiny
    lower, upper = _prioritize_tails(frame, center, y.std(axis=1, keepdims=True))
    depth = xp.minimum(size, config.MAX_TAIL_OFFSET) * xp.where(offset < 0, lower, upper)
    factor = config.TAIL_FACTOR[0] + config.TAIL_FACTOR[1] * depth
    axial = xp.where(size == size.max(axis=0), factor, 1)
    radial = 1 + config.RADIAL_TAIL_GROWTH / xp.sqrt(xp.maximum(is_parent.sum(), 1))
    moved = center + offset * xp.where(build_indices(y) % 2 == 0, axial, radial)
    return frame.forward(xp.where(is_parent > 0, moved, y))[0]


def _prioritize_tails(frame: NonlinearFrame, center: Array, sd: Array) -> list[Array]:
    """For each parent's lower and upper tail, 1 if none is heavier, and near 0 if one clearly is.

    A lighter tail has no mass far out, and fitting the frame there would degrade it in a funnel's
    neck. A mean always gets 1, since the neck magnifies any error in its weights.
    """
    quantiles = frame.skew.forward(center + sd * np.asarray([-3, 3, -1, 1, 0], sd.dtype))[0]
    far, near = xp.split(quantiles[:, :4] - quantiles[:, 4:], 2, axis=1)
    heaviness = xp.clip(xp.nan_to_num(far / (3 * near)), 1, config.HEAVY_TAIL_RATIO)
    heaviness *= 1 - frame.coupling.child_mask
    priorities = (heaviness / heaviness.max()) ** config.TAIL_PREFERENCE
    return xp.split(xp.where(frame.coupling.is_scale_parent, priorities, 1), 2, axis=1)


def join_tail_points(particles: Evaluation, tails: Evaluation) -> Evaluation:
    """The `particles`, then the `tails`. A particle replaces each point that left the target."""
    max_deficit = config.MAX_TAIL_DEFICIT * (len(particles.position) + 1)
    is_near = abs(tails.logdensity - particles.logdensity) < max_deficit
    tails = select(tails.is_finite & is_near, tails, particles)
    return jax.tree.map(lambda *parts: xp.concatenate(parts, axis=-1), particles, tails)
