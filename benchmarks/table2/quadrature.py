"""The distribution of the ideal algorithm in one dimension, on a grid, without sampling error.

A distribution is stored as its density ratio h to the target. The flow is reversible, so a
trajectory of length t maps h to x ↦ E h(x_t(x, y)) for y ~ N(0, 1). The flow is integrated
independently of the library's integrators.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from scipy.linalg import expm
from scipy.special import xlogy

from rhmc_jax.times import Law, Schedule

Function = Callable[[np.ndarray], np.ndarray]

TIME_STEP = 0.1
SUBSTEP_COUNT = 5
MOMENTA = np.linspace(-6.5, 6.5, 105)
QUANTILE_LEVELS = (np.arange(2000) + 0.5) / 2000


class QuadratureGrid:
    """A uniform grid for the target ∝ exp(−potential).

    Args:
        potential: Negative log density, up to a constant.
        gradient: Derivative of `potential`.
        half_width: The grid spans [−half_width, half_width].
        point_count: Number of grid points.
    """

    def __init__(
        self, potential: Function, gradient: Function, half_width: float, point_count: int
    ) -> None:
        self.x, self.spacing = np.linspace(-half_width, half_width, point_count, retstep=True)
        self.target = _normalize_weights(np.exp(-potential(self.x)))
        self._gradient = gradient
        self._phase_space = np.meshgrid(self.x, MOMENTA, indexing="ij")
        self._flow_matrices = [np.eye(point_count)]

    def make_normal_ratio(self, mean: float, sd: float) -> np.ndarray:
        """Return the density ratio of N(`mean`, `sd`²) to the target."""
        return _normalize_weights(np.exp(-0.5 * ((self.x - mean) / sd) ** 2)) / self.target

    def compute_kl(self, ratio: np.ndarray) -> float:
        return float(self.target @ xlogy(ratio, ratio))

    def compute_w2(self, ratio: np.ndarray) -> float:
        masses = self.target * ratio, self.target
        quantiles, target_quantiles = (
            np.interp(QUANTILE_LEVELS, np.cumsum(m) - m / 2, self.x) for m in masses
        )
        return float(np.sqrt(np.mean((quantiles - target_quantiles) ** 2)))

    def apply_flow(self, ratio: np.ndarray, step_count: int) -> np.ndarray:
        """Return the density ratio after one trajectory of length `step_count`·TIME_STEP."""
        while len(self._flow_matrices) <= step_count:
            self._flow_matrices.append(self._compute_next_flow_matrix())
        new_ratio = self._flow_matrices[step_count] @ ratio
        return new_ratio / (self.target @ new_ratio)

    def iterate_rhmc(self, ratio: np.ndarray, times: Schedule, count: int) -> list[np.ndarray]:
        """Return `ratio` and its value after each of `count` iterations of Algorithm 1."""
        ratios = [ratio]
        for k in range(1, count + 1):
            weights = enumerate(_compute_time_weights(times(k)))
            ratios.append(
                np.sum(
                    [w * self.apply_flow(ratios[-1], step_count) for step_count, w in weights],
                    axis=0,
                )
            )
        return ratios

    def iterate_langevin(self, ratio: np.ndarray, count: int) -> list[np.ndarray]:
        """Return `ratio` and its value after each of `count` overdamped Langevin time steps."""
        odds = np.sqrt(self.target[1:] / self.target[:-1])
        rates = (np.diag(odds, 1) + np.diag(1 / odds, -1)) / self.spacing**2
        transition_matrix = expm(TIME_STEP * (rates - np.diag(rates.sum(axis=1))))
        ratios = [ratio]
        for _ in range(count):
            ratios.append(transition_matrix @ ratios[-1])
        return ratios

    def _compute_next_flow_matrix(self) -> np.ndarray:
        (x, y), h, size = self._phase_space, TIME_STEP / SUBSTEP_COUNT, len(self.x)
        for _ in range(SUBSTEP_COUNT):
            x = x + h / 2 * y
            y = y - h * self._gradient(x)
            x = x + h / 2 * y
        self._phase_space = x, y
        columns = np.clip((x - self.x[0]) / self.spacing, 0, size - 1.000001)
        weights = np.broadcast_to(_normalize_weights(np.exp(-0.5 * MOMENTA**2)), x.shape)
        cells = columns + size * np.arange(size)[:, None]
        return _bin_linearly(cells.ravel(), weights.ravel(), size**2).reshape(size, size)


def log_cosh(x: np.ndarray) -> np.ndarray:
    """Convex and smooth, but not strongly convex. Its derivative is tanh."""
    return np.logaddexp(x, -x)


def _compute_time_weights(distribution: Law) -> np.ndarray:
    nodes = np.asarray(distribution.quantile(jnp.asarray(QUANTILE_LEVELS)), np.float64) / TIME_STEP
    return _bin_linearly(nodes, np.full(len(nodes), 1 / len(nodes)), int(nodes.max()) + 2)


def _bin_linearly(fractional_indices: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Split each weight linearly between the two nodes adjacent to its fractional index."""
    left, fraction = fractional_indices.astype(int), fractional_indices % 1
    upper = weights * fraction
    return np.bincount(left, weights - upper, size) + np.bincount(left + 1, upper, size)


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()
