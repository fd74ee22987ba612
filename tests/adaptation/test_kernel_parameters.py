"""The step size, the width estimates and the trajectory plan."""

import numpy as np
import pytest
from adaptation_support import build_uniform_weights, draw_normal_columns, evaluate_gaussian

from rhmc_jax.adaptation import config, kernel_parameters
from rhmc_jax.core.density import Evaluation
from rhmc_jax.kernels.synchronous import TransitionCounts


def build_scales(dim=4, **values):
    scales = kernel_parameters.init_scales(dim, np.dtype("f"))
    return scales._replace(**{name: np.float32(value) for name, value in values.items()})


def build_rates(acceptance, blocked=0.0, low_acceptance=0.0):
    return TransitionCounts(*np.float32([acceptance, acceptance, 0, blocked, 0, low_acceptance]))


def estimate_widths(particles):
    dim, count = particles.position.shape
    scales = build_scales(dim)
    for _ in range(40):
        scales = kernel_parameters.estimate_widths(scales, particles, build_uniform_weights(count))
    return scales


@pytest.mark.parametrize("critical_step", [0.01, 0.5, 3.0])
def test_step_size_converges_to_the_target_rejection_rate(critical_step):
    scales = build_scales()
    for _ in range(30):
        rates = build_rates(1 - min((scales.step_limit / critical_step) ** 2, 1))
        scales = kernel_parameters.update_step_size(scales, scales.step_limit, rates)
    step_size = scales.step_limit
    expected = config.TARGET_REJECTION_RATE / (1 + min(step_size, config.LONG_STEP_SIZE) ** 2 / 2)
    assert (step_size / critical_step) ** 2 == pytest.approx(expected, rel=0.02)
    assert scales.time_multiplier == 1


def test_low_acceptance_shortens_the_step_and_boundaries_shorten_the_time():
    def update_scales(*rates):
        return kernel_parameters.update_step_size(build_scales(), 1.0, build_rates(*rates))

    acceptance = 1 - config.TARGET_REJECTION_RATE / 1.5  # the target at a step size of 1
    assert update_scales(acceptance).step_limit == pytest.approx(1, abs=0.01)
    assert update_scales(acceptance, 0, 0.05).step_limit < 0.8
    blocked = update_scales(0.2 * acceptance, 0.8)
    assert blocked.step_limit == pytest.approx(1, abs=0.01) and blocked.time_multiplier < 0.5
    assert update_scales(1).step_limit <= config.MAX_STEP_SIZE


def test_widths_have_no_sampling_noise_where_the_frame_is_exact():
    positions = draw_normal_columns(50, 64)
    scales = estimate_widths(evaluate_gaussian(positions - positions.mean(axis=1, keepdims=True)))
    assert scales.width == pytest.approx(1, abs=1e-3)
    assert scales.tail_width == pytest.approx(1, abs=1e-3)


def test_width_is_the_largest_principal_sd():
    direction, count = np.ones(10) / 10**0.5, 4096
    factor = np.eye(10) + 2 * np.outer(direction, direction)
    scales = estimate_widths(evaluate_gaussian(factor @ draw_normal_columns(10, count), factor))
    # Within 5 standard errors. Control: the largest marginal sd, 1.34, is not.
    tolerance = 5 * 3 / (2 * count) ** 0.5
    assert abs(scales.width - 3) < tolerance < abs(scales.width - 1.8**0.5)
    assert abs(scales.direction @ direction) > 0.99
    assert scales.gradient_norm == pytest.approx((9 + 1 / 9) ** 0.5, rel=0.02)


def test_tail_width_exceeds_the_width_for_exponential_tails():
    # Quantiles of a Laplace distribution, whose E[z²] is 2 and whose E[z⁴]/(3·E[z²]) is 4.
    distances = -np.log((np.arange(20_000) + 0.5) / 20_000)
    z = np.float32([[*distances, *-distances]])
    scales = estimate_widths(Evaluation(z, -abs(z[0]), -np.sign(z)))
    np.testing.assert_allclose([scales.width, scales.tail_width], [2**0.5, 2], rtol=0.02)


@pytest.mark.parametrize(("width", "step_limit"), [(1, 3), (1, 0.5), (7, 0.5), (30, 1.5)])
def test_trajectory_covers_a_quarter_period_with_the_fewest_steps(width, step_limit):
    scales = build_scales(width=width, step_limit=step_limit)
    step_size, num_steps = kernel_parameters.plan_trajectory(scales, np.int32(512))
    time = config.QUARTER_PERIOD * width
    angle, max_angle = 2 * np.arctan(np.array([step_size, step_limit]) / 2)
    assert angle <= max_angle + 1e-6 and (num_steps - 1) * max_angle < time
    assert time - config.STEP_COUNT_TOLERANCE * max_angle <= num_steps * angle <= time + 1e-4


def test_trajectory_is_shortened_at_max_steps():
    scales = build_scales(width=1000, step_limit=0.5)
    assert kernel_parameters.plan_trajectory(scales, np.int32(3)) == pytest.approx((0.5, 3))
    assert kernel_parameters.plan_trajectory(scales, np.int32(10**6))[1] == config.MAX_NUM_STEPS
