"""Accuracy and efficiency metrics, implemented independently of rhmc_jax's diagnostics."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.targets import Target

COLD_START_PARTICLE_COUNT = 4096
_MIN_BATCH_COUNT, _MAX_BATCH_COUNT = 64, 512
_MIN_ESS_PER_BATCH = 20
_ESS_RELATIVE_TOLERANCE = 0.2


class MomentErrors(NamedTuple):
    """Maximum errors over the evaluated coordinates; NaN if any draw is NaN."""

    mean_error: float  # In reference sds.
    sd_error: float  # Relative to the reference sd.
    # Of the first or second central moment, in units of that moment's sd.
    moment_error: float

    @property
    def is_within_coarse_tolerance(self) -> bool:
        """Whether every mean is within 0.1 sd and every sd within 15% of the reference."""
        return self.mean_error <= 0.1 and self.sd_error <= 0.15


class Efficiency(NamedTuple):
    """Effective sample size (ESS) per draw, minimized over first and second central moments.

    If `is_converged` is False, the run was too short and `ess_per_draw` is an upper bound.
    """

    ess_per_draw: float
    is_converged: bool

    def compute_cost(self, gradients_per_draw: float) -> float:
        """Return gradients per effective sample; a lower bound unless `is_converged`."""
        return gradients_per_draw / self.ess_per_draw


def draw_initial_positions(seed: int, particle_count: int, dim: int) -> np.ndarray:
    """Draw the initial positions that all samplers use: uniform on (−2, 2)."""
    return np.random.default_rng(seed).uniform(-2, 2, (particle_count, dim)).astype(np.float32)


def compute_errors(target: Target, draws: Any) -> MomentErrors:
    """Compute the errors of `draws`, given in sampled coordinates with shape [..., dim]."""
    deviations = _standardize_draws(target, draws).reshape(-1, target.dim)
    return _compute_errors_from_moments(target, deviations.mean(0), np.square(deviations).mean(0))


def _standardize_draws(target: Target, draws: Any) -> np.ndarray:
    # Draws of a diverged sampler may overflow.
    with np.errstate(over="ignore", invalid="ignore"):
        return (target.evaluation_transform(np.asarray(draws, float)) - target.mean) / target.sd


def _compute_power_sums(deviations: Any) -> tuple[Any, Any]:
    """Return per-chain sums of `deviations` and their squares, and pooled sums of squares."""
    xp = deviations.__array_namespace__()
    moments = xp.concatenate([deviations, deviations**2], axis=-1)
    return moments.sum(1), (moments**2).sum((0, 1))


@functools.partial(jax.jit, static_argnums=0)
def _compute_power_sums_on_device(target: Target, draws: jax.Array, start: int, stop: int) -> Any:
    """Reduce `draws[:, start:stop]` on the device, because a transfer is slower than sampling."""
    index = jax.numpy.arange(draws.shape[1])[:, None]
    deviations = (target.evaluation_transform(draws) - target.mean) / target.sd
    return _compute_power_sums(jax.numpy.where((start <= index) & (index < stop), deviations, 0))


def _compute_errors_from_moments(
    target: Target, first_moment: np.ndarray, second_moment: np.ndarray
) -> MomentErrors:
    variance = np.maximum(second_moment - first_moment**2, 0)
    # If the reference has no fourth moment, use that of a Gaussian.
    square_sd = np.sqrt(2) if target.square_sd is None else target.square_sd / target.sd**2
    return MomentErrors(
        mean_error=float(np.abs(first_moment).max()),
        sd_error=float(np.abs(np.sqrt(variance) - 1).max()),
        moment_error=float(np.abs([first_moment, (variance - 1) / square_sd]).max()),
    )


class StreamingEvaluator:
    """Computes errors and ESS from chunks of draws, in memory independent of the run length.

    The ESS per chain is a moment's variance divided by the variance of the chain means. With fewer
    than 512 chains, each chain is split into batches (the method of batch means). The estimate has
    converged if the first half of the run, split into the same number of batches, has an ESS of at
    least 20 per batch and agrees with the full run within 20%.
    """

    def __init__(self, target: Target, chain_count: int) -> None:
        self.target, self.chain_count = target, chain_count
        self.draw_count = 0  # Per chain.
        self._max_batches_per_chain = max(1, _MAX_BATCH_COUNT // chain_count)
        self._sums = np.zeros((chain_count, 2 * target.dim))  # Deviations, then their squares.
        self._sum_of_squares = np.zeros(2 * target.dim)
        self._stride = 1
        self._prefix_sums = [self._sums]  # Cumulative sums after every `_stride` draws.

    def add_draws(self, draws: Any, length: int | None = None) -> None:
        """Accumulate the next chunk.

        Args:
            draws: Sampled coordinates, with shape [chains, draws, dim].
            length: Number of valid draws per chain; the rest is padding. Defaults to all.
        """
        if draws.ndim != 3 or draws.shape[::2] != (self.chain_count, self.target.dim):
            expected = f"({self.chain_count}, draws, {self.target.dim})"
            raise ValueError(f"draws has shape {draws.shape}; expected {expected}")
        start, length = 0, length or draws.shape[1]
        while start < length:
            stop = min(length, start + self._stride - self.draw_count % self._stride)
            if isinstance(draws, np.ndarray):
                stop = min(stop, start + 1 + 2**16 // self.chain_count)
                sums = _compute_power_sums(_standardize_draws(self.target, draws[:, start:stop]))
            else:
                sums = jax.device_get(
                    _compute_power_sums_on_device(self.target, draws, start, stop)
                )
            self._accumulate_sums(stop - start, *sums)
            start = stop

    def compute_errors(self) -> MomentErrors:
        return _compute_errors_from_moments(
            self.target, *np.split(self._sums.mean(0) / self.draw_count, 2)
        )

    def estimate_efficiency(self) -> Efficiency:
        stride_count = len(self._prefix_sums) - 1
        if stride_count < 2:
            raise ValueError(f"ESS requires at least 2 draws per chain; got {self.draw_count}")
        min_batch_count = min(-(-_MIN_BATCH_COUNT // self.chain_count), stride_count)
        batch_count = min(self._max_batches_per_chain, stride_count // 2)
        while batch_count >= min_batch_count:
            if self._has_ess_converged(batch_count):
                # Batches of half the length passed the convergence check, and give an estimate with
                # lower variance.
                return Efficiency(
                    self._estimate_ess_per_draw(
                        stride_count, min(2 * batch_count, self._max_batches_per_chain)
                    ),
                    True,
                )
            batch_count = batch_count * 3 // 4
        return Efficiency(self._estimate_ess_per_draw(stride_count, min_batch_count), False)

    def _accumulate_sums(self, length: int, sums: np.ndarray, sum_of_squares: np.ndarray) -> None:
        self._sums = self._sums + sums
        self._sum_of_squares += sum_of_squares
        self.draw_count += length
        if self.draw_count % self._stride == 0:
            self._prefix_sums.append(self._sums)
        if len(self._prefix_sums) > 8 * self._max_batches_per_chain:
            self._prefix_sums, self._stride = self._prefix_sums[::2], 2 * self._stride

    def _has_ess_converged(self, batch_count: int) -> bool:
        half_stride_count = (len(self._prefix_sums) - 1) // 2
        half_run_ess = self._estimate_ess_per_draw(half_stride_count, batch_count)
        full_run_ess = self._estimate_ess_per_draw(2 * half_stride_count, batch_count)
        has_min_ess = (
            half_run_ess * half_stride_count * self._stride / batch_count >= _MIN_ESS_PER_BATCH
        )
        return has_min_ess and abs(half_run_ess / full_run_ess - 1) <= _ESS_RELATIVE_TOLERANCE

    def _estimate_ess_per_draw(self, stride_count: int, batch_count: int) -> float:
        """Estimate from the first `stride_count` strides, in `batch_count` batches per chain."""
        edges = np.arange(batch_count + 1) * stride_count // batch_count
        sums = np.diff([self._prefix_sums[edge] for edge in edges], axis=0)
        lengths = np.diff(edges)[:, None, None] * self._stride
        mean = sums.sum((0, 1)) / (self.chain_count * lengths.sum())
        between_batch_squares = np.sum((sums - lengths * mean) ** 2 / lengths, (0, 1))
        total_draw_count = self.chain_count * self.draw_count
        variance = (
            self._sum_of_squares / total_draw_count - (self._sums.sum(0) / total_draw_count) ** 2
        )
        return float(
            np.min(variance * (batch_count * self.chain_count - 1) / between_batch_squares)
        )
