"""Each affine frame recovers a Gaussian from an ensemble that is far from stationarity."""

import numpy as np
import pytest
from adaptation_support import build_uniform_weights, draw_normal_columns, evaluate_gaussian
from sampler_support import build_random_frame

from rhmc_jax.adaptation import affine_fit, config
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Evaluation
from rhmc_jax.frames import Dense, Diagonal, LowRank
from rhmc_jax.frames.base import pull_back_evaluation


def fit_frame(particles, round_count, max_ratio=300.0):
    frame = affine_fit.build_identity_frame(particles.position)
    weights = build_uniform_weights(len(particles.logdensity))
    for _ in range(round_count):
        inner = pull_back_evaluation(frame, particles)
        frame = call_in_numpy(affine_fit.refit_frame, frame, particles, inner, weights, max_ratio)
    return frame


def compute_jacobian(frame, dim):
    images = frame.forward(np.eye(dim, dim + 1))[0]
    return images[:, :-1] - images[:, -1:]


def compute_whitening_error(frame, factor):
    """The largest deviation from 1 of the target's principal sds in the frame."""
    whitened = np.linalg.solve(compute_jacobian(frame, len(factor)), factor)
    return np.abs(np.linalg.svd(whitened, compute_uv=False) - 1).max()


@pytest.mark.parametrize("seed", range(5))
def test_dense_fit_recovers_an_ill_conditioned_gaussian(seed):
    rng = np.random.default_rng(seed)
    factor = 10 ** rng.uniform(-4, 4, (6, 1)) * (rng.normal(size=(6, 6)) + 2 * np.eye(6))
    positions = factor @ (10 ** rng.uniform(-0.5, 0.5, (6, 1)) * rng.uniform(1, 5, (6, 40)))
    frame = fit_frame(evaluate_gaussian(positions, factor), 5)
    assert isinstance(frame, Dense) and compute_whitening_error(frame, factor) < 0.005
    np.testing.assert_allclose(frame.shift, positions.mean(axis=1), rtol=1e-3)
    # Control: the covariance of the positions alone does not whiten the target.
    empirical = Dense(frame.shift, np.linalg.cholesky(np.cov(positions)))
    assert compute_whitening_error(empirical, factor) > 0.5


def test_diagonal_fit_recovers_the_scales_in_one_round():
    scales = np.geomspace(1e-6, 1e6, 40)
    positions = scales[:, None] * np.random.default_rng(0).uniform(3, 4, (40, 16))
    frame = fit_frame(evaluate_gaussian(positions, np.diag(scales)), 1)
    assert isinstance(frame, Diagonal)
    np.testing.assert_allclose(frame.scale, scales, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_low_rank_fit_recovers_a_few_extreme_directions(seed):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(100, 2)))[0]
    factor = np.eye(100) + basis * (np.array([0.1, 10]) - 1) @ basis.T
    particles = evaluate_gaussian(factor @ rng.uniform(1, 4, (100, 128)), factor)
    frame = fit_frame(particles, 12)
    assert isinstance(frame, LowRank) and compute_whitening_error(frame, factor) < 0.05
    assert compute_whitening_error(frame.diagonal, factor) > 5


def test_max_ratio_sets_the_scale_where_scores_are_zero():
    positions = draw_normal_columns(40, 16)
    frame = fit_frame(Evaluation(positions, 0 * positions[0], 0 * positions), 1, max_ratio=2.0)
    spread = np.abs(positions - positions.mean(axis=1, keepdims=True)).mean(axis=1)
    np.testing.assert_allclose(frame.scale, 2 * 1.25 * spread, rtol=1e-5)


def test_robust_weights_discount_only_extreme_particles():
    positions = np.ones((3, 100))
    positions[:, 0] = 1e4
    prior = np.float32(np.arange(100) != 1)
    weights = affine_fit.compute_robust_weights(evaluate_gaussian(positions), prior)
    expected = prior.copy()
    expected[0] = (config.MAX_UNWEIGHTED_FIT_SIZE * 1e4**0.01 / 1e4) ** 2
    np.testing.assert_allclose(weights, expected / expected.sum(), rtol=1e-4)


@pytest.mark.parametrize("kind", ["diagonal", "low rank", "dense"])
def test_log_det_jacobian_matches_the_jacobian(kind):
    frame = build_random_frame(kind, 4, 0)
    expected = np.linalg.slogdet(compute_jacobian(frame, 4))[1]
    np.testing.assert_allclose(frame.log_det_jacobian, expected, atol=1e-5)
