"""Warm-up recovers from bad starts and extreme scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_matches_moments,
    assert_sampling_error,
    build_normal_args,
    build_regression_problem,
    draw_uniform_starts,
    normal_logdensity,
    regression_logdensity,
)

import rhmc_jax as rhmc
from benchmarks.warmup import observe_warmup


@pytest.mark.parametrize(
    "starts",
    [np.zeros((512, 4)), np.linspace(-1, 1, 512)[:, None] * np.ones(4), np.full((512, 4), 1e6)],
    ids=["at the mode", "on one line", "at one distant point"],
)
def test_degenerate_ensembles(starts):
    sd = np.float32([0.01, 1, 3, 100])
    assert_matches_moments(
        rhmc.sample(KEY, normal_logdensity, particles=starts, args=build_normal_args(0, sd)), 0, sd
    )


@pytest.mark.parametrize(
    ("mean", "sd"),
    [(0, [1e-6, 1e6, 1, 1]), (1e4, 1), ([1e8, 0, -3e-3, 5], [1e6, 1e-9, 1e-6, 1e12]), (0, 1e-8)],
)
def test_extreme_scales(mean, sd):
    args = build_normal_args(mean, sd)
    assert_matches_moments(rhmc.sample(KEY, normal_logdensity, np.zeros(4), args=args), *args)


def test_starts_with_large_gradients_do_not_overshoot():
    args, *_ = build_regression_problem(200, 4, noise_sd=1.0)
    rounds = []
    observe_warmup(
        KEY,
        regression_logdensity,
        args,
        draw_uniform_starts(5),
        lambda _, x: rounds.append(x) or rounds[1:],
    )
    assert rounds[1][:, -1].max() < 6  # full steps take the log of the noise sd beyond 40


def test_initial_steps_are_not_limited_on_a_gaussian():
    args = build_normal_args(1, [0.1, 1, 3, 10])
    assert_matches_moments(
        rhmc.sample(KEY, normal_logdensity, np.zeros(4), args=args, num_warmup=3), *args
    )


def cone_logdensity(x):
    return -jnp.linalg.norm(x)


@pytest.mark.parametrize(
    "nan_indices", [slice(None, None, 2), slice(None, None, 3), slice(1, None)]
)
def test_gradient_is_nan_at_some_starts(nan_indices):
    starts = draw_uniform_starts(4)
    starts[nan_indices] = 0
    result = rhmc.sample(KEY, cone_logdensity, particles=starts)
    assert_matches_moments(result, 0, np.sqrt(5))


def gamma_logdensity(x, shape):
    return jnp.sum((shape - 1) * jnp.log(x) - x)


@pytest.mark.parametrize(("shape", "init"), [(2, 1), (2, 1e-3), (1, 1)])
def test_support_boundary(shape, init):
    result = rhmc.sample(KEY, gamma_logdensity, np.full(4, init), args=(float(shape),))
    assert_matches_moments(result, shape, np.sqrt(shape))
    assert result.findings.blocked > 0


@pytest.mark.slow
def test_bounded_support_with_zero_gradient():
    def triangle_logdensity(x):
        return jnp.where(jnp.all(x > 0) & (jnp.sum(x) < 0.01), 0.0, -jnp.inf)

    assert_matches_moments(
        rhmc.sample(KEY, triangle_logdensity, np.full(2, 0.003)), 0.01 / 3, 0.01 / np.sqrt(18)
    )


@pytest.mark.parametrize(
    ("noise_sd", "coefficient_scale"), [(2e4, 1), (2e4, 1e5), (1e-3, 1), (1, 1e3)]
)
@pytest.mark.parametrize("seed", range(2))
def test_regression_far_from_its_scale(noise_sd, coefficient_scale, seed):
    args, mean, sd = build_regression_problem(1000, 3, noise_sd, coefficient_scale, seed)
    assert_matches_moments(
        rhmc.sample(jax.random.key(seed), regression_logdensity, np.zeros(4), args=args), mean, sd
    )


def test_one_particle_with_an_overflowing_density():
    args, mean, sd = build_regression_problem(1000, 3, 1.0)
    starts = draw_uniform_starts(4)
    starts[0, -1], starts[1, -1] = -40, -20
    assert_matches_moments(
        rhmc.sample(KEY, regression_logdensity, particles=starts, args=args), mean, sd
    )


def mixture_logdensity(x, weights, means, sds):
    terms = -0.5 * jnp.sum(((x - means) / sds[:, None]) ** 2, axis=1) - len(x) * jnp.log(sds)
    return jax.nn.logsumexp(terms + jnp.log(weights))


def build_mixture_args(weights, centers, sds):
    return np.float32(weights), np.float32(centers)[:, None] * np.ones(2, "f"), np.float32(sds)


@pytest.mark.parametrize("offset", [0, 1e-4])
def test_one_particle_in_a_narrow_mode_of_negligible_mass(offset):
    starts = draw_uniform_starts(2)
    starts[5] = 0.5 + offset
    args = build_mixture_args([1, 1e-6], [0, 0.5], [1, 1e-4])
    result = rhmc.sample(KEY, mixture_logdensity, particles=starts, args=args)
    assert_matches_moments(result, 0, 1)
    assert result.state.parameters.num_steps == 1 and result.state.parameters.step_size > 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "centers", "sds", "starts"),
    [
        ([0.8, 0.2], [-20, 20], [1, 1], draw_uniform_starts(2) + np.tile([-20, 20], 256)[:, None]),
        ([0.8, 0.2], [-20, 20], [1, 1], draw_uniform_starts(2)),
        (
            [0.5, 0.5],
            [-20, 20],
            [1e-3, 1],
            draw_uniform_starts(2) / 100 + np.tile([-20, 20], 256)[:, None],
        ),
        (
            [0.5, 0.5],
            [-20, 20],
            [1, 1],
            draw_uniform_starts(2) + np.where(np.arange(512) < 3, 20, -20)[:, None],
        ),
    ],
    ids=["started in both", "started between", "unequal widths", "three particles in one"],
)
def test_separate_modes_fail_the_convergence_check_and_keep_their_particles(
    weights, centers, sds, starts
):
    args = build_mixture_args(weights, centers, sds)
    result = assert_sampling_error("unmixed", mixture_logdensity, particles=starts, args=args)
    assert 0 < np.mean(result.draws[..., 0] > 0) < 1


@pytest.mark.parametrize("num_warmup", [0, 1, 19])
def test_fixed_warmup_length(num_warmup):
    args = build_normal_args(30, [0.1, 1, 1, 10])
    result = rhmc.sample(
        KEY, normal_logdensity, np.zeros(4), args=args, num_warmup=num_warmup, throw=False
    )
    if num_warmup == 19:
        assert_matches_moments(result, *args)
        assert 19 < result.warmup_gradients < 40
    else:
        assert result.warmup_gradients == 1 + num_warmup
        assert "unconverged" in result.problems[-1]
        assert_matches_moments(rhmc.resume(normal_logdensity, result.state, args=args), *args)
