"""The structure search and the least-squares initialization of the nonlinear frame."""

import numpy as np
import pytest
from adaptation_support import draw_normal_columns, evaluate_gaussian

from rhmc_jax.adaptation import least_squares, structure
from rhmc_jax.core.density import Evaluation
from rhmc_jax.frames.nonlinear import build_identity_nonlinear_frame


@pytest.mark.parametrize("seed", range(3))
def test_two_group_scales_are_found_in_any_order(seed):
    z = draw_normal_columns(10, 1024, seed)
    sds = np.exp(np.repeat(z[:2], 4, axis=0))
    positions = np.vstack([z[:2], sds * z[2:]])
    by_log_sds = (z[2:] ** 2 - 1).reshape(2, 4, -1).sum(axis=1) - z[:2]
    gradient = np.vstack([by_log_sds, -z[2:] / sds])
    order = np.random.default_rng(seed).permutation(10)  # the new index of each coordinate
    particles = Evaluation(positions[order.argsort()], 0 * z[0], gradient[order.argsort()])
    frame, is_found = structure.guess_nonlinear_frame(particles)
    assert is_found and set(np.flatnonzero(frame.coupling.child_mask == 0)) == set(order[:2])
    np.testing.assert_array_equal(frame.coupling.parents[0, order[2:]], np.repeat(order[:2], 4))


@pytest.mark.parametrize("correlation", [0, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_no_structure_is_found_in_a_gaussian(seed, correlation):
    factor = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(10))
    particles = evaluate_gaussian(factor @ draw_normal_columns(10, 1024, seed), factor)
    assert not structure.guess_nonlinear_frame(particles)[1]


def test_least_squares_fits_only_the_child_on_a_narrow_ridge():
    x, width = draw_normal_columns(3, 1024), 0.02
    x[1] = 1 + 2 * x[0] - 0.5 * x[0] ** 2 + width * x[1]
    x[2] += x[0]
    mask = np.float32([[0, 1, 1], [0, 0, 0], [0, 0, 0]])
    coupling = build_identity_nonlinear_frame(3, x.dtype).coupling
    coupling = coupling._replace(parent_mask=mask, shift_mask=mask)
    weights = least_squares.fit_ridge_locations(coupling, x).weights
    expected, (residual_sum,), *_ = np.polyfit(np.float64(x[0]), x[1], 2, full=True)
    actual = [weights.curvature[1, 1], weights.location[1, 1], weights.location[0, 1]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.exp(weights.log_scale[0, 1]) == pytest.approx((residual_sum / 1024) ** 0.5, rel=1e-3)
    assert not np.any(np.stack(weights)[..., [0, 2]])
