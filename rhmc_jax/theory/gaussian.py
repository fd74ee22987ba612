"""The ideal algorithm on a centred Gaussian target, from a Gaussian initial distribution.

Coordinates are principal axes, independent under both. After K iterations the distribution is a
Gaussian mixture with one component for each sequence of times. Its moments are computed exactly,
and its KL is bounded. Results have one row for the initial distribution and one for each iteration.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rhmc_jax.core import validation
from rhmc_jax.times import Schedule, validate_schedule


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray


class KLBounds(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray


def kl(target_variance: ArrayLike, mean: ArrayLike, variance: ArrayLike) -> np.ndarray:
    """KL(N(mean, variance) ‖ N(0, target_variance)), summed over the last axis.

    Args:
        target_variance: the target's variance along each axis.
        mean: the initial mean along each axis.
        variance: the initial variance along each axis.
    """
    return _compute_kl_terms(*_validate_gaussians(target_variance, mean, variance)).sum(axis=-1)


def w2(target_variance: ArrayLike, mean: ArrayLike, variance: ArrayLike) -> np.ndarray:
    """The Wasserstein-2 distance between N(mean, variance) and N(0, target_variance).

    Args:
        target_variance: the target's variance along each axis.
        mean: the initial mean along each axis.
        variance: the initial variance along each axis.
    """
    target, mean, variance = _validate_gaussians(target_variance, mean, variance)
    return np.sqrt(np.sum(mean**2 + (np.sqrt(variance) - np.sqrt(target)) ** 2, axis=-1))


def moments(
    target_variance: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    times: Schedule,
    num_iterations: int,
) -> Moments:
    """Each iteration multiplies the mean by φ(ω), and E x² − σ² by (1 + φ(2ω))/2, for ω = 1/σ.

    Args:
        target_variance: the target's variance along each axis.
        mean: the initial mean along each axis.
        variance: the initial variance along each axis.
        times: a `Law` that defines `mean_cosine`, or a schedule of such.
        num_iterations: the iteration count K.
    """
    target, mean, variance = _validate_gaussians(target_variance, mean, variance)
    first, second = _compute_decay(target, times, num_iterations)
    means = first * mean
    return Moments(means, target + second * (variance + mean**2 - target) - means**2)


def kl_bounds(
    target_variance: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    times: Schedule,
    num_iterations: int,
) -> KLBounds:
    """Bound the exact KL. Only the upper bound can verify a theorem.

    The lower bound is the KL of the Gaussian with the same moments. The upper bound is the mean KL
    of the mixture's components: along each axis, a component's KL is convex in P = ∏cos²ωτ and zero
    at P = 0, so it is at most P·KL₀, and E P is known.

    Args:
        target_variance: the target's variance along each axis.
        mean: the initial mean along each axis.
        variance: the initial variance along each axis.
        times: a `Law` that defines `mean_cosine`, or a schedule of such.
        num_iterations: the iteration count K.
    """
    target, mean, variance = _validate_gaussians(target_variance, mean, variance)
    lower = kl(target, *moments(target, mean, variance, times, num_iterations))
    _, decay = _compute_decay(target, times, num_iterations)
    return KLBounds(lower, decay @ _compute_kl_terms(target, mean, variance))


def _compute_kl_terms(target: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    excess = variance / target - 1
    with np.errstate(divide="ignore"):  # a point mass has infinite KL
        return 0.5 * (mean**2 / target + excess - np.log1p(excess))


def _compute_decay(target: np.ndarray, times: Schedule, num_iterations: int) -> np.ndarray:
    """Compute E ∏cos ωτ and E ∏cos² ωτ, the decay factors of the first two moments."""
    times, omega = validate_schedule(times), target**-0.5
    num_iterations = validation.validate_count("num_iterations", num_iterations, minimum=0)
    cosines = [times(k + 1).mean_cosine for k in range(num_iterations)]
    first = [np.ones_like(omega), *(cosine(omega) for cosine in cosines)]
    second = [np.ones_like(omega), *((1 + cosine(2 * omega)) / 2 for cosine in cosines)]
    return np.cumprod([first, second], axis=1)


def _validate_gaussians(*values: ArrayLike) -> tuple[np.ndarray, ...]:
    arrays = np.broadcast_arrays(*(np.atleast_1d(np.asarray(value, float)) for value in values))
    target, _, variance = arrays
    if not (np.isfinite(arrays).all() and (target > 0).all() and (variance >= 0).all()):
        raise ValueError(
            "target_variance must be positive, variance non-negative, and both and mean finite."
        )
    return tuple(arrays)
