"""Targets that need no data and whose moments have closed forms."""

from typing import Any

import jax
import numpy as np

from benchmarks.targets.densities import normal_log_scale_logpdf, normal_logpdf
from benchmarks.targets.target import ReferenceMoments, Target, make_target


def _compute_centred_normal_moments(sd: np.ndarray) -> ReferenceMoments:
    return ReferenceMoments(np.zeros_like(sd), sd, np.sqrt(2) * sd**2)


def gaussian_logdensity(x: jax.Array, whitening: jax.Array) -> jax.Array:
    return normal_logpdf(x @ whitening)


def build_gaussian() -> Target:
    """Build a randomly rotated Gaussian with variances from 1e-2 to 1e2."""
    variances = np.geomspace(1e-2, 1e2, 100)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(100, 100))).Q
    reference = _compute_centred_normal_moments(np.sqrt(rotation**2 @ variances))
    return make_target("gaussian", gaussian_logdensity, (rotation / np.sqrt(variances),), reference)


def banana_logdensity(x: jax.Array) -> jax.Array:
    return normal_logpdf(x[0], 0.0, 10.0) + normal_logpdf(x[1], 0.03 * (x[0] ** 2 - 100))


def build_banana() -> Target:
    # The second coordinate is 3(χ² − 1) + N(0, 1), and χ² has central moments 2 and 60.
    second_moment = np.array([100.0, 9 * 2 + 1])
    fourth_moment = np.array([3 * 100.0**2, 81 * 60 + 6 * 9 * 2 + 3])
    reference = ReferenceMoments(
        np.zeros(2), np.sqrt(second_moment), np.sqrt(fourth_moment - second_moment**2)
    )
    return make_target("banana", banana_logdensity, (), reference)


def funnel_logdensity(x: jax.Array) -> jax.Array:
    return normal_logpdf(x[0], 0.0, 3.0) + normal_log_scale_logpdf(x[1:], 0.0, x[0] / 2)


def _standardize_funnel(x: Any) -> Any:
    xp = x.__array_namespace__()
    return xp.concat([x[..., :1], x[..., 1:] * xp.exp(-x[..., :1] / 2)], axis=-1)


def build_funnel() -> Target:
    """Build Neal's funnel, evaluated on v and x·exp(−v/2) because x is too heavy-tailed."""
    reference = _compute_centred_normal_moments(np.array([3.0] + 9 * [1.0]))
    return make_target("funnel", funnel_logdensity, (), reference, _standardize_funnel)
