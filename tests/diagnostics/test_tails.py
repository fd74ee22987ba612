"""Detection of trapped particles and undefined moments, on draws of known distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import KEY, draw_uniform_starts

import rhmc_jax as rhmc
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Density
from rhmc_jax.diagnostics import moments, tails

SHAPE = (100, 40, 512)  # draws, independent rows, particles
DISTRIBUTIONS = {  # the generator, whether the mean is undefined, whether the sd is undefined
    "normal": (lambda rng: rng.normal(size=SHAPE), False, False),
    "exponential": (lambda rng: rng.exponential(size=SHAPE), False, False),
    "log-normal": (lambda rng: rng.lognormal(size=SHAPE), False, False),
    "Student t, 4": (lambda rng: rng.standard_t(4, SHAPE), False, False),
    "rare event": (lambda rng: rng.random(SHAPE) < 1e-3, False, False),
    "constant": (lambda rng: np.ones(SHAPE), False, False),
    "Student t, 2": (lambda rng: rng.standard_t(2, SHAPE), False, True),
    "half-Cauchy": (lambda rng: np.abs(rng.standard_cauchy(SHAPE)), True, True),
    "Lévy": (lambda rng: rng.normal(size=SHAPE) ** -2, True, True),
}


def add_block(sums, draws):
    is_drawn = np.ones(len(draws), bool)
    return call_in_numpy(moments.add_block, sums, draws, is_drawn, is_drawn)


def assess_draws(draws):
    draws = np.float32(draws)
    sums = call_in_numpy(moments.init_sums, draws[0])
    for block in np.split(draws, 10):
        sums = add_block(sums, block)
    statistics = (
        call_in_numpy(moments.sum_squared_deviations, sums),
        sums.peaks,
        np.float32(len(draws)),
    )
    return call_in_numpy(tails.assess_tails, *statistics), call_in_numpy(
        tails.find_trapped, *statistics
    )


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_nonexistent_moments_are_flagged_undefined(name):
    generate_draws, undefined_mean, undefined_sd = DISTRIBUTIONS[name]
    flags, trapped = assess_draws(generate_draws(np.random.default_rng(0)))
    assert np.mean(flags.undefined_mean == undefined_mean) >= 0.95
    assert np.mean(flags.undefined_sd == undefined_sd) >= 0.9
    assert not trapped.any()


def test_one_trapped_particle_is_detected_and_not_flagged_heavy_tailed():
    rng = np.random.default_rng(0)
    draws = rng.normal(3.9, 1.1, SHAPE)
    draws[:, :, 7] = rng.uniform(21, 27, SHAPE[:2])
    flags, trapped = assess_draws(draws)
    np.testing.assert_array_equal(trapped, np.broadcast_to(np.arange(512) == 7, trapped.shape))
    assert not flags.heavy.any()


def test_one_outlying_draw_invalidates_only_the_sd():
    draws = np.random.default_rng(0).normal(size=SHAPE)
    draws[50, :, 7] = 200
    flags, trapped = assess_draws(draws)
    assert flags.undefined_sd.all() and not flags.undefined_mean.any() and not trapped.any()


def resume_with_particle_at(logdensity, position, **options):
    """Resume a converged run after moving particle 7 to `position`."""
    state = rhmc.sample(KEY, logdensity, particles=draw_uniform_starts(2), **options).state
    positions = state.ensemble.point.untransformed.position.at[:, 7].set(position)
    density = Density.trace(logdensity, state.layout, options.get("args", ()))
    point = state.frame.build_point(evaluate_density(density, positions))
    state = state._replace(ensemble=state.ensemble._replace(point=point))
    return rhmc.resume(logdensity, state, throw=False, **options)


def test_one_mostly_divergent_particle_fails_the_convergence_check():
    def compute_logdensity(x):
        """For x[0] > 6 the sd of x[1] is 2e-3, so all but the shortest steps diverge."""
        narrow_mode = -0.5 * (x[1] / 2e-3) ** 2 - 0.5 * (x[0] - 7) ** 2 / 0.3**2 + 12
        return jnp.where(x[0] > 6, narrow_mode, -0.5 * jnp.sum(x**2))

    result = resume_with_particle_at(compute_logdensity, np.float32([7, 0]))
    assert result.findings.diverged < 0.005, "the mean divergence rate must be below its threshold"
    assert not result.converged and np.flatnonzero(result.findings.diverging).tolist() == [7]
    assert "(particle 7)" in result.problems[0]


def test_sd_is_nan_for_a_coordinate_with_infinite_variance():
    result = rhmc.sample(KEY, lambda x: -1.5 * jnp.log1p(x**2 / 2), 0.0, throw=False)
    assert np.isnan(result.sd)


def test_a_half_cauchy_has_no_mean_for_any_key():
    """Single long steps undersample the tail, and then two in three runs report a mean."""
    positive = pytest.importorskip("numpyro.distributions").constraints.positive
    for key in jax.random.split(KEY, 8):
        result = rhmc.sample(key, lambda x: -jnp.log1p(x**2), 1.0, constraints=positive)
        assert np.isnan(result.mean)
