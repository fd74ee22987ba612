"""Faults of the density itself, found by one small step from every particle."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import estimate_quantile
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.base import Frame, Point

_MAX_ROUNDING_ERROR = 0.25  # nats; beyond it the Metropolis test is unreliable
_MAX_MISMATCH_RATE = 0.3  # of the particles, at which the gradient may fail to predict the value


class Faults(NamedTuple):
    """Flags, some with an entry for each sampled coordinate."""

    coarse_density: Array
    coarse_position: Array
    wrong_gradient: Array
    heavy_tailed: Array
    tail_exponent: Array  # the largest −x·g, which a tail of the form x^−a keeps below a
    incurable: Array  # more warm-up cannot remove the fault


def perturb_positions(frame: Frame, point: Point, step_size: Array) -> Array:
    """Return a position near each particle, at which to evaluate the density for `find_faults`."""
    z = point.transformed.position
    # Differences between particles point in all directions, and need no random numbers.
    direction = xp.roll(z, 1, axis=1) - z
    direction /= xp.sqrt((direction**2).mean(axis=0) + 1e-30)
    return frame.forward(z + _choose_distance(step_size) * direction)[0]


def find_faults(layout: Layout, point: Point, nearby: Evaluation, step_size: Array) -> Faults:
    (x, logdensity, gradient), dtype = point.untransformed, layout.dtype
    epsilons = np.repeat([dtype.type(jnp.finfo(d).eps) for d in layout.dtypes], layout.sizes)
    rounding = np.finfo(dtype).eps * abs(logdensity)
    coarse_density = (rounding > _MAX_ROUNDING_ERROR).mean(dtype=dtype) > 0.5

    center = estimate_quantile(x, 0.5)
    offsets = x - center[:, None]
    position_error = xp.minimum(epsilons[:, None] * abs(x * gradient), 1).mean(axis=1)
    is_unresolved = abs(offsets).mean(axis=1) < epsilons * abs(center)
    coarse_position = (position_error > _MAX_ROUNDING_ERROR) | is_unresolved

    # By the trapezoid rule the gradients must predict the change in the value.
    terms = (gradient + nearby.gradient) * (nearby.position - x) / 2
    predicted, actual = terms.sum(axis=0), nearby.logdensity - logdensity
    tolerance = 0.25 * (abs(actual) + abs(predicted)) + 0.2 * _choose_distance(step_size)
    is_mismatch = abs(actual - predicted) > tolerance + 4 * rounding
    is_wrong = is_mismatch.mean(dtype=dtype) > _MAX_MISMATCH_RATE
    # The coordinates whose terms correlate most with the error are its likely cause.
    agreement = xp.where(is_mismatch, xp.sign(terms) * xp.sign(actual - predicted), 0)
    correlation = abs(agreement.sum(axis=1))
    return Faults(
        coarse_density=coarse_density,
        coarse_position=coarse_position,
        wrong_gradient=is_wrong & (correlation >= correlation.max() / 2),
        heavy_tailed=_find_heavy_tails(point.transformed),
        tail_exponent=(-offsets * gradient).max(axis=1),
        incurable=coarse_density | coarse_position.any() | is_wrong,
    )


def _choose_distance(step_size: Array) -> Array:
    return xp.clip(0.2 * step_size, 0.002, 0.05)


def _find_heavy_tails(particles: Evaluation) -> Array:
    """Whether each marginal seems to have no variance. In the frame, a funnel does not count.

    By Stein's identity −E[z⁵g]/E[z⁴] is 5 for a light tail, and at most 3 without a variance. That
    is noisy, so the positions must agree: the arithmetic mean of their distances is 1.5 times the
    geometric one for a normal, and 1.8 times for t₂.
    """
    z = particles.position - particles.position.mean(axis=1, keepdims=True)
    quartic = (z**2) ** 2
    second, fourth = (z**2).mean(axis=1), quartic.mean(axis=1)
    stein = (quartic * z * particles.gradient).mean(axis=1)
    distance = abs(z - xp.roll(z, 1, axis=1))
    relative = distance / distance.mean(axis=1, keepdims=True)
    ratio = xp.exp(-xp.log(xp.where(relative > 0, relative, 1)).mean(axis=1))
    return (-stein < 2.7 * fourth) & (fourth > 10 * second**2) & (ratio > 1.8)
