import jax
import numpy as np
import pytest
from paper_support import KEY, MAX_Z_SCORE, TIME_DISTRIBUTIONS, compute_max_z_score
from scipy import stats

from rhmc_jax import times

T, COUNT = 1.7, 100_000
TRIANGLE, EXPONENTIAL = stats.triang(0, scale=T), stats.expon(scale=T)


def sample_times(distribution):
    return np.asarray(distribution.sample(KEY, (COUNT,)), np.float64)


@pytest.mark.parametrize(
    ("time_class", "expected", "alternative"),
    [(times.Triangular, TRIANGLE, EXPONENTIAL), (times.Exponential, EXPONENTIAL, TRIANGLE)],
)
def test_continuous_distributions(time_class, expected, alternative):
    assert stats.kstest(sample_times(time_class(T)), expected.cdf).pvalue > 1e-6
    assert stats.kstest(sample_times(time_class(T)), alternative.cdf).pvalue < 1e-12
    assert stats.kstest(sample_times(time_class(1.05 * T)), expected.cdf).pvalue < 1e-12


def test_endpoint_triangular_mixes_a_point_mass_and_a_triangular():
    tau = sample_times(times.EndpointTriangular(T))
    at_end = tau == np.float32(T)
    assert compute_max_z_score(at_end, 0.5) < MAX_Z_SCORE
    assert stats.kstest(tau[~at_end], TRIANGLE.cdf).pvalue > 1e-6


def test_fixed_is_a_point_mass():
    assert (sample_times(times.Fixed(T)) == np.float32(T)).all()


@pytest.mark.parametrize("time_class", TIME_DISTRIBUTIONS)
def test_mean_and_mean_cosine_agree_with_the_quantiles(time_class):
    tau = np.asarray(time_class(T).quantile((np.arange(COUNT) + 0.5) / COUNT), np.float64)
    omega = np.array([0, 0.3, 1, 4])
    np.testing.assert_allclose(tau.mean(), time_class(T).mean, rtol=1e-4)
    np.testing.assert_allclose(
        np.cos(np.outer(tau, omega)).mean(0), time_class(T).mean_cosine(omega), atol=1e-4
    )


@pytest.mark.parametrize("time_class", TIME_DISTRIBUTIONS)
def test_extreme_levels_give_finite_times(time_class):
    tau = jax.jit(time_class.quantile)(time_class(T), np.float32([0, 1 - 2**-24]))
    assert np.isfinite(tau).all() and (tau >= 0).all()


def test_lemma_4_gamma_mixture_of_triangles_is_exponential():
    def compute_p_value(shape):
        scales = np.random.default_rng(0).gamma(shape, T, COUNT)
        return stats.kstest(sample_times(times.Triangular(scales)), EXPONENTIAL.cdf).pvalue

    assert compute_p_value(3) > 1e-6
    assert compute_p_value(2.8) < 1e-12


def test_each_distribution_has_a_distinct_treedef():
    structures = [jax.tree.structure(time_class(T)) for time_class in TIME_DISTRIBUTIONS]
    assert all(structures.count(structure) == 1 for structure in structures)


def test_growing_schedule():
    assert times.growing()(4) == times.EndpointTriangular((9 / 8) ** 2)
    assert times.growing(3)(2).scale == pytest.approx(3 * 9 / 8)


def test_chebyshev_times_match_the_roots_and_are_periodic():
    roots = np.polynomial.Chebyshev.basis(5, domain=[0.1, 4]).roots()[::-1]
    schedule = times.chebyshev(0.1, 4, 5)
    actual = [schedule(k).scale for k in range(1, 11)]
    np.testing.assert_allclose(actual, np.tile(np.pi / 2 / np.sqrt(roots), 2), rtol=1e-5)
    with pytest.raises(ValueError, match="smoothness"):
        times.chebyshev(4, 0.1, 5)
