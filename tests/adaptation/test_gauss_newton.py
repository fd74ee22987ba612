"""The optimizer of the nonlinear frame, its tail training points, and its score."""

import numpy as np
import pytest
from adaptation_support import draw_funnel, draw_normal_columns, evaluate_funnel, evaluate_gaussian
from sampler_support import build_random_frame

from rhmc_jax.adaptation import affine_fit, config, gauss_newton, structure, tail_points
from rhmc_jax.adaptation.nonlinear_fit import score_frame
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.frames.nonlinear import build_identity_nonlinear_frame
from rhmc_jax.frames.sinh_arcsinh import SinhArcsinhFrame

DIM = 5


def build_funnel_frame(slope=1.0):
    """The children's log sd is `slope` times coordinate 0. A slope of 1 is exact."""
    frame = build_identity_nonlinear_frame(DIM, np.dtype("f"))
    mask, log_scale = np.zeros((3, DIM), "f"), np.zeros((4, DIM), "f")
    mask[0, 1:], log_scale[1, 1:] = 1, slope
    weights = frame.coupling.weights._replace(log_scale=log_scale)
    return frame._replace(coupling=frame.coupling._replace(parent_mask=mask, weights=weights))


def build_training_data(frame, particles, step_index):
    positions = call_in_numpy(tail_points.place_tail_points, frame, particles.position, step_index)
    return tail_points.join_tail_points(particles, evaluate_funnel(positions))


def compute_log_scale_error(frame):
    """The range of the error in a child's log sd, over ±3 sds of the parent."""
    positions = np.zeros((DIM, 13), "f")
    positions[0] = np.linspace(-3, 3, 13)
    log_scale = frame.coupling.condition(frame.standardization.inverse(positions)).log_scale
    return np.ptp(log_scale[1:] - positions[0], axis=1).max()


@pytest.mark.parametrize("seed", range(3))
def test_optimizer_recovers_the_frame_of_a_funnel(seed):
    particles = evaluate_funnel(draw_funnel(DIM, 512, seed))
    guess = call_in_numpy(structure.guess_nonlinear_frame, particles)[0]
    affine = affine_fit.build_identity_frame(particles.position)
    state, is_final = (
        gauss_newton.OptimizerState(guess, affine, affine, np.True_, np.int32(0)),
        False,
    )
    while not is_final:
        data = build_training_data(state.nonlinear, particles, state.step_count)
        state, is_final = call_in_numpy(gauss_newton.step_optimizer, state, data)
    assert state.step_count < config.MAX_FIT_STEPS
    assert compute_log_scale_error(state.nonlinear) < 0.15 < 0.5 < compute_log_scale_error(guess)


def test_score_is_zero_only_for_the_exact_frame():
    particles = evaluate_funnel(draw_funnel(DIM, 512))
    affine = affine_fit.build_identity_frame(particles.position)
    exact, inexact, identity = (
        score_frame(frame, affine, build_training_data(frame, particles, np.int32(0)))
        for frame in map(build_funnel_frame, (1.0, 0.7, 0.0))
    )
    assert abs(exact.fisher_divergence) < 1e-4 and not exact.has_poor_tails
    assert config.NEGLIGIBLE_LOSS < inexact.fisher_divergence < identity.fisher_divergence
    assert inexact.has_poor_tails


def test_tail_points_move_the_parents_and_keep_the_standardized_children():
    frame, positions = build_funnel_frame(), draw_funnel(DIM, 512)
    tails = tail_points.place_tail_points(frame, positions, np.int32(0))
    expected = positions[1:] * np.exp(-positions[0])
    np.testing.assert_allclose(tails[1:] * np.exp(-tails[0]), expected, rtol=1e-4)
    assert tails[0].std() > config.TAIL_FACTOR[0] * positions[0].std()


@pytest.mark.parametrize(
    ("skews", "is_mean", "is_extended"),
    [
        ((0, 0), (0, 0), [[True, True], [True, True]]),
        ((0, -0.5), (0, 0), [[False, False], [True, False]]),
        ((0, -0.5), (1, 0), [[True, True], [True, False]]),
        ((0.8, -0.8), (0, 0), [[False, True], [True, False]]),
    ],
)
def test_tail_points_extend_along_means_and_the_heaviest_tails_of_scales(
    skews, is_mean, is_extended
):
    frame, zero = build_random_frame("nonlinear", 4, 0).outer, np.zeros(4, "f")
    shift_mask = frame.coupling.parent_mask * np.float32([*is_mean, 0])[:, None]
    skew = SinhArcsinhFrame(np.float32([*skews, 0, 0]), zero, zero + 0.5)
    frame = frame._replace(coupling=frame.coupling._replace(shift_mask=shift_mask), skew=skew)
    positions = frame.forward(np.random.default_rng(0).normal(size=(4, 2048)).astype("f"))[0]
    parents = frame.inverse(tail_points.place_tail_points(frame, positions, np.int32(0)))[:2]
    assert (np.stack([parents.min(1) < -7, parents.max(1) > 7], axis=1) == is_extended).all()


def test_particles_replace_the_tail_points_that_left_the_target():
    particles = evaluate_gaussian(draw_normal_columns(2, 3))
    tails = evaluate_gaussian(np.array([[3, 3, 100], [0, 0, 0]]))
    tails.gradient[0, 1] = np.nan
    data = tail_points.join_tail_points(particles, tails)
    for actual, bulk, tail in zip(data, particles, tails, strict=True):
        np.testing.assert_array_equal(actual, np.hstack([bulk, tail[..., :1], bulk[..., 1:]]))
