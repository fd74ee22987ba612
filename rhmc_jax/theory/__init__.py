"""The guarantees of Mitra, Srinivasan, Wang and Wibisono (arXiv:2607.12902), in NumPy.

Every bound is for the exact flow, and does not account for discretization error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rhmc_jax import times as schedules
from rhmc_jax.core import validation
from rhmc_jax.core.validation import validate_non_negative, validate_positive
from rhmc_jax.theory import gaussian as gaussian
from rhmc_jax.times import GROWTH, Exponential, Law, Schedule, Triangular


class Plan(NamedTuple):
    """`times` and `num_iterations` for `run`, with the resulting bounds."""

    times: Schedule
    num_iterations: int
    total_time: float  # an upper bound; for exponential times, the expectation
    kl_bound: float


def talagrand_contraction(
    alpha: float, times: Law, semi_convexity: float = 0.0, *, sharp: bool = False
) -> float:
    """Theorem 1's factor C = (2/(3 − M/α))·(1 + 1/(αT²)), which bounds KL_(k+1)/KL_k.

    Args:
        alpha: the constant α of the target's Talagrand inequality.
        times: a `Triangular` or `Exponential` distribution with scale T.
        semi_convexity: M in ∇²f ⪰ −M·I, with 0 ≤ M < α.
        sharp: whether to use the proof's tighter term 1/(2αT²) if `times` is `Exponential`.
    """
    alpha, semi_convexity = _validate_curvatures(alpha, semi_convexity)
    if not isinstance(times, Triangular | Exponential):
        raise ValueError(f"Theorem 1 needs times to be Triangular or Exponential; got {times!r}.")
    scaled_time_squared = alpha * validate_positive("The scale of times", times.scale) ** 2
    if sharp and isinstance(times, Exponential):
        scaled_time_squared *= 2
    return 2 / (3 - semi_convexity / alpha) * (1 + 1 / scaled_time_squared)


def talagrand_bound(
    alpha: float, kl0: float, times: Law, num_iterations: int, semi_convexity: float = 0.0
) -> float:
    """Theorem 1: KL_K ≤ C^K·KL₀.

    Args:
        alpha: the constant α of the target's Talagrand inequality.
        kl0: the KL divergence of the initial distribution from the target.
        times: a `Triangular` or `Exponential` distribution with scale T.
        num_iterations: the iteration count K.
        semi_convexity: M in ∇²f ⪰ −M·I, with 0 ≤ M < α.
    """
    factor = talagrand_contraction(alpha, times, semi_convexity)
    return _compound_factor(factor, num_iterations) * validate_non_negative("kl0", kl0)


def plan_talagrand(
    alpha: float,
    kl0: float,
    eps: float,
    semi_convexity: float = 0.0,
    *,
    law: type[Law] = Triangular,
) -> Plan:
    """Corollary 1: T = 2/√(α − M), and the iteration count for KL ≤ `eps`.

    Args:
        alpha: the constant α of the target's Talagrand inequality.
        kl0: the KL divergence of the initial distribution from the target.
        eps: the required KL divergence.
        semi_convexity: M in ∇²f ⪰ −M·I, with 0 ≤ M < α.
        law: the class `Triangular` or `Exponential`.
    """
    alpha, semi_convexity = _validate_curvatures(alpha, semi_convexity)
    if law not in (Triangular, Exponential):
        raise ValueError(f"Corollary 1 needs law to be Triangular or Exponential; got {law!r}.")
    times = law(2 / math.sqrt(alpha - semi_convexity))
    factor = talagrand_contraction(alpha, times, semi_convexity)
    count = _count_iterations(validate_non_negative("kl0", kl0), eps, factor)
    return Plan(times, count, count * times.scale, factor**count * kl0)


def log_concave_contraction(horizons: Sequence[float]) -> float:
    """Theorem 2's factor for any horizons T₁, ..., T_K: ∏ max(8/9, T²_(k−1)/T²_k), with T₀ = 1.

    Args:
        horizons: the positive scales T₁, ..., T_K of `EndpointTriangular`.
    """
    squares = np.square([1.0, *(validate_positive("Each of horizons", T) for T in horizons)])
    return float(np.prod(np.maximum(1 / GROWTH, squares[:-1] / squares[1:])))


def log_concave_bound(kl0: float, w2: float, num_iterations: int) -> float:
    """Theorem 2: KL_K + (8/9)^K·W_K²/3 ≤ (8/9)^K·(KL₀ + W₀²/3), under `times.growing()`.

    Args:
        kl0: the KL divergence of the initial distribution from the target.
        w2: the Wasserstein-2 distance (not squared) from the initial distribution to the target.
        num_iterations: the iteration count K.
    """
    return _compound_factor(1 / GROWTH, num_iterations) * _compute_potential(kl0=kl0, w2=w2)


def plan_log_concave(kl0: float, w2: float, eps: float) -> Plan:
    """Corollary 2: the growing schedule, for KL ≤ `eps`.

    Args:
        kl0: the KL divergence of the initial distribution from the target.
        w2: the Wasserstein-2 distance (not squared) from the initial distribution to the target.
        eps: the required KL divergence.
    """
    count = _count_iterations(_compute_potential(kl0=kl0, w2=w2), eps, 1 / GROWTH)
    total_time = float(np.sum(schedules.compute_growing_horizon(1.0, np.arange(1, count + 1))))
    return Plan(schedules.growing(), count, total_time, log_concave_bound(kl0, w2, count))


def langevin_bound(w2: float, time: float) -> float:
    """Overdamped Langevin on a log-concave target: KL_t ≤ W₀²/(4t) (Otto and Villani, 2001).

    Args:
        w2: the Wasserstein-2 distance (not squared) from the initial distribution to the target.
        time: the diffusion time t.
    """
    return validate_non_negative("w2", w2) ** 2 / (4 * validate_positive("time", time))


def quadratic_growth_bound(alpha: float, gap: float, horizon: float, num_iterations: int) -> float:
    """Algorithm 2 at λ = 0 on a convex f of quadratic growth α: (2/3 + 2/(3αT²))^K·(f(x₀) − f*).

    Args:
        alpha: the quadratic growth constant α.
        gap: the initial optimality gap f(x₀) − f*.
        horizon: the integration time T.
        num_iterations: the iteration count K.
    """
    factor = talagrand_contraction(alpha, Triangular(validate_positive("horizon", horizon)))
    return _compound_factor(factor, num_iterations) * validate_non_negative("gap", gap)


def convex_bound(gap: float, distance: float, num_iterations: int) -> float:
    """Algorithm 2 at λ = 1 with `optim.growing()`: (8/9)^K·(f(x₀) − f* + |x₀ − x*|²/3).

    Args:
        gap: the initial optimality gap f(x₀) − f*.
        distance: the initial distance |x₀ − x*| from a minimizer.
        num_iterations: the iteration count K.
    """
    return _compound_factor(1 / GROWTH, num_iterations) * _compute_potential(
        gap=gap, distance=distance
    )


def _validate_curvatures(alpha: float, semi_convexity: float) -> tuple[float, float]:
    alpha = validate_positive("alpha", alpha)
    expected = f"at least 0 and below alpha = {alpha} for Theorem 1"
    return alpha, validation.validate_number(
        "semi_convexity", semi_convexity, lambda m: 0 <= m < alpha, expected
    )


def _compute_potential(**terms: float) -> float:
    """Compute gap + distance²/3. The keywords name the two values in error messages."""
    gap, distance = (validate_non_negative(name, value) for name, value in terms.items())
    return gap + distance**2 / 3


def _compound_factor(factor: float, num_iterations: int) -> float:
    num_iterations = validation.validate_count("num_iterations", num_iterations, minimum=0)
    with np.errstate(over="ignore"):  # a factor above 1 can overflow to a valid, infinite bound
        return float(np.power(factor, num_iterations))


def _count_iterations(initial_bound: float, eps: float, factor: float) -> int:
    """Count the iterations until the bound is at most `eps`; at least 1, as `run` requires."""
    eps = validate_positive("eps", eps)
    return max(1, math.ceil(math.log(max(initial_bound, eps) / eps) / -math.log(factor)))
