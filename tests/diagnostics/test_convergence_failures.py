"""A run that fails raises an error that states the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import (
    KEY,
    assert_sampling_error,
    build_normal_args,
    draw_uniform_starts,
    normal_logdensity,
)
from scipy import stats

import rhmc_jax as rhmc


@pytest.mark.parametrize(
    ("logdensity", "match"),
    [
        (lambda x: jnp.sum(x) * jnp.nan, "value is NaN or infinite at 512 .* gradient at 0"),
        (lambda x: -jnp.linalg.norm(x), "infinite at 0 of them, and its gradient at 512"),
    ],
)
def test_no_finite_start_raises(logdensity, match):
    with pytest.raises(ValueError, match=match):
        rhmc.sample(KEY, logdensity, particles=np.zeros((512, 4)))


def improper_logdensity(position, weights):
    return -0.5 * (position["fixed"] ** 2 + jnp.dot(weights, position["group"]["free"]) ** 2)


@pytest.mark.parametrize(
    ("weights", "names"),
    [([1, 0], r"group.free\[1\],"), ([1, 1], r"group.free\[0\], group.free\[1\],")],
)
def test_improper_direction_is_reported(weights, names):
    init = {"fixed": 0.0, "group": {"free": np.zeros(2)}}
    result = assert_sampling_error(
        f"flat along {names}", improper_logdensity, init, args=(np.float32(weights),)
    )
    assert result.warmup_gradients < 10_000


@pytest.mark.slow
def test_one_sided_improper_direction_is_reported():
    def separated_logdensity(x):
        return jax.nn.log_sigmoid(x["slope"]) - x["other"] ** 2 / 2

    assert_sampling_error("flat along slope", separated_logdensity, {"slope": 0.0, "other": 0.0})


@jax.custom_vjp
def scale_gradient(x, factors):
    return x


scale_gradient.defvjp(lambda x, factors: (x, factors), lambda factors, g: (factors * g, None))


def wrong_gradient_logdensity(x, factors):
    return -0.5 * jnp.sum(scale_gradient(x, factors) ** 2)


@pytest.mark.parametrize(
    ("factors", "names"), [([-1, -1, -1, -1], r"x\[0\]"), ([1, 1, -1, 1], r"x\[2\]\.")]
)
def test_wrong_gradient(factors, names):
    args = (np.float32(factors),)
    result = assert_sampling_error(
        f"gradient disagrees.* for {names}",
        wrong_gradient_logdensity,
        np.zeros(4),
        args=args,
        nonlinear=False,
    )
    assert result.warmup_gradients < 5000


def test_infinite_density_is_never_accepted_and_is_reported():
    def singular_logdensity(x):
        return jnp.where(jnp.abs(x[0] - 1) < 0.01, jnp.inf, -0.5 * jnp.sum(x**2))

    result = assert_sampling_error(r"\+inf", singular_logdensity, np.zeros(4))
    assert np.abs(result.draws[..., 0] - 1).min() >= 0.01


def student_logdensity(x, degrees_of_freedom):
    return -(degrees_of_freedom + 1) / 2 * jnp.sum(jnp.log1p(x**2 / degrees_of_freedom))


def sample_student(degrees_of_freedom, seed):
    key, args = jax.random.key(seed), (degrees_of_freedom,)
    return rhmc.sample(key, student_logdensity, np.zeros(2), args=args, throw=False)


def compute_quantile_z_score(draws, degrees_of_freedom):
    """The largest error of the empirical CDF at five Student t quantiles, in standard errors."""
    levels = np.array([0.01, 0.1, 0.5, 0.75, 0.99])
    quantiles = stats.t.ppf(levels, degrees_of_freedom)
    fractions = np.mean(np.asarray(draws)[..., None] < quantiles, axis=1)
    # Pooled over the coordinates: one without a long tail excursion underestimates its variance.
    standard_error = np.sqrt(fractions.var(axis=0).mean(axis=0) / len(fractions))
    return np.max(np.abs(fractions.mean(axis=0) - levels) / standard_error)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_student_t_with_finite_variance_converges_to_its_quantiles(seed):
    result = sample_student(3.0, seed)
    assert result.converged and result.problems == []
    assert np.all(np.abs(result.mean) < 5 * result.mcse)
    # Control: the quantiles for 6 degrees of freedom must fail.
    assert compute_quantile_z_score(result.draws, 3) < 5 < compute_quantile_z_score(result.draws, 6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_cauchy_is_unconverged_and_has_no_mean_or_sd(seed):
    result = sample_student(1.0, seed)
    assert not result.converged and "heavy-tailed" in result.problems[0]
    assert np.isnan(result.mean).all() and np.isnan(result.sd).all()
    # Control: with 5 degrees of freedom both moments are reported.
    control = sample_student(5.0, seed)
    assert control.converged and np.isfinite([control.mean, control.sd]).all()


def test_one_frozen_particle_is_reported_with_its_index():
    def point_mass_logdensity(x):
        return jnp.where(x[0] == 3.5, 100.0, 0.0) - 0.5 * jnp.sum(x**2)

    state = rhmc.sample(
        KEY, point_mass_logdensity, np.zeros(2), num_particles=2048, num_draws=1
    ).state
    point = state.ensemble.point
    frozen_point = jax.tree.map(lambda v: v.at[..., 7].set(3.5), point)
    value = point.untransformed.logdensity.at[7].set(point_mass_logdensity(np.full(2, 3.5)))
    frozen_point = frozen_point._replace(
        transformed=frozen_point.transformed._replace(logdensity=value),
        untransformed=frozen_point.untransformed._replace(
            logdensity=value, gradient=-frozen_point.untransformed.position
        ),
    )
    with pytest.raises(rhmc.SamplingError, match=r"1 of 2048 .* frozen.*particle 7\)") as caught:
        rhmc.resume(
            point_mass_logdensity,
            state._replace(ensemble=state.ensemble._replace(point=frozen_point)),
        )
    assert np.all(caught.value.result.ess == 0)


def test_constant_draws_fail_the_convergence_check():
    def point_mass_logdensity(x):
        return jnp.where(jnp.all(x == 1), 0.0, -jnp.inf)

    result = assert_sampling_error(
        "512 of 512 particles are frozen", point_mass_logdensity, particles=np.ones((512, 4))
    )
    assert not np.any(result.ess > 0)


@pytest.mark.slow
def test_funnel_with_an_affine_frame_fails_the_convergence_check():
    def funnel_logdensity(x):
        return -(x[0] ** 2) / 18 - 0.5 * jnp.sum(x[1:] ** 2 * jnp.exp(-x[0]) + x[0])

    assert_sampling_error(
        "diverged|unmixed|frozen|unconverged",
        funnel_logdensity,
        particles=draw_uniform_starts(10),
        nonlinear=False,
    )


@pytest.mark.parametrize(("target_ess", "num_draws"), [(1e7, 100), (8000, 8), (8000, 1)])
def test_unreachable_target_ess_raises(target_ess, num_draws):
    result = assert_sampling_error(
        "target_ess",
        normal_logdensity,
        np.zeros(4),
        args=build_normal_args(),
        target_ess=target_ess,
        num_draws=num_draws,
    )
    assert result.draws.shape[1] == num_draws
