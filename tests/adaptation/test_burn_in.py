"""The initial state, the first step sizes and the termination test of burn-in."""

import numpy as np
import pytest
from adaptation_support import (
    build_uniform_weights,
    build_warmup_state,
    draw_normal_columns,
    evaluate_gaussian,
)

from rhmc_jax.adaptation import burn_in, config
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Evaluation


def test_nonfinite_starts_are_replaced_by_finite_ones():
    particles = evaluate_gaussian(draw_normal_columns(3, 32))
    particles.logdensity[0], particles.gradient[1, 5] = -np.inf, np.nan
    replaced = build_warmup_state(particles).ensemble.point.untransformed
    assert replaced.is_finite.all()
    assert set(replaced.position[0]) == set(particles.position[0, particles.is_finite])


def test_initial_step_is_limited_only_for_a_gradient_that_the_frame_does_not_explain():
    positions, gradient = np.zeros((3, 64), "f"), np.full((3, 64), 2, "f")
    gradient[:, :2], positions[:, 1] = 300, -300
    starts = Evaluation(positions, positions[0], gradient)
    multipliers = call_in_numpy(burn_in.limit_initial_steps, starts)
    # The first displacement is proportional to multiplier² · gradient.
    assert multipliers[0] ** 2 * 300 == pytest.approx(config.INITIAL_GRADIENT_RATIO * 2)
    assert (multipliers[1:] == 1).all()


@pytest.mark.parametrize(
    ("mean", "sd", "expected"),
    [(0, 1, True), (0.5, 0.866, False), (-0.5, 1, False)],
)
def test_equilibration_requires_the_stationary_mean(mean, sd, expected):
    particles = evaluate_gaussian(mean + sd * draw_normal_columns(10, 256))
    assert burn_in.is_equilibrated(particles, build_uniform_weights(256)) == expected
