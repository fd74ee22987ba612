"""Ranking, tracking and replacement of outlier particles."""

import numpy as np
import pytest
from adaptation_support import draw_normal_columns, evaluate_gaussian

from rhmc_jax.adaptation import config, outliers


def rank_with_one_outlier(is_burn_in):
    positions = draw_normal_columns(4, 200)
    positions[0, 7] = 30
    return outliers.rank_particles(evaluate_gaussian(positions), is_burn_in)


def find_first_restart(ranking, is_burn_in, has_moved, gain):
    """Return the first round that marks outliers and their indices, or None after 40 rounds."""
    state = outliers.init_outliers(np.ones_like(gain))
    for round_count in range(1, 41):
        state, is_outlier = outliers.update_outliers(state, ranking, has_moved, gain, is_burn_in)
        if is_outlier.any():
            return round_count, list(np.flatnonzero(is_outlier))
    return None


@pytest.mark.parametrize("is_burn_in", [True, False])
def test_only_a_distant_particle_lags(is_burn_in):
    ranking = rank_with_one_outlier(is_burn_in)
    assert list(np.flatnonzero(ranking.is_lagging)) == [7]
    assert ranking.weights.sum() == pytest.approx(1) and ranking.weights[7] < 0.02 / 200
    assert (ranking.weights[7] > 0) == is_burn_in


@pytest.mark.parametrize(("sd", "expected"), [(1e3, False), (1, True)])
def test_low_density_lags_only_if_the_mass_is_low_too(sd, expected):
    """Both components have a peak density of 1000⁻⁴, so the wide one has half of the mass."""
    position, logdensity, gradient = particles = evaluate_gaussian(draw_normal_columns(4, 200))
    position[:, :10] = 50 + sd * position[:, :10]
    logdensity[:10] -= 4 * np.log(1e3)
    gradient[:, :10] /= sd
    assert (outliers.rank_particles(particles, False).is_lagging[:10] == expected).all()


@pytest.mark.parametrize("is_burn_in", [True, False])
def test_lagging_particle_is_restarted_unless_it_makes_progress(is_burn_in):
    ranking, has_moved = rank_with_one_outlier(is_burn_in), np.ones(200, bool)
    ranking = ranking._replace(mass_deficit=0 * ranking.deficit)  # so that none counts as trapped
    expected = (config.MAX_LAG_ROUNDS[not is_burn_in], [7])
    assert find_first_restart(ranking, is_burn_in, has_moved, 0 * ranking.deficit) == expected
    assert find_first_restart(ranking, is_burn_in, has_moved, ranking.deficit / 2) is None


@pytest.mark.parametrize(
    ("trapped_count", "expected"), [(2, (config.MAX_UNMIXED_ITERATIONS + 1, [0, 1])), (40, None)]
)
def test_trapped_particles_are_restarted_only_if_they_are_few(trapped_count, expected):
    is_trapped = np.arange(200) < trapped_count
    ranking = outliers.rank_particles(evaluate_gaussian(draw_normal_columns(4, 200)), False)
    ranking = ranking._replace(mass_deficit=np.float32(10 * is_trapped))
    assert find_first_restart(ranking, False, ~is_trapped, np.zeros(200, "f")) == expected


def test_replacement_copies_whole_columns_evenly_from_the_donors():
    index = np.arange(12)
    particles = (index, np.stack([index, -index]))
    sources, rows = outliers.replace_particles(particles, index < 6, index >= 9)
    assert sorted(sources[:6]) == [9, 9, 10, 10, 11, 11] and list(sources[6:]) == list(index[6:])
    np.testing.assert_array_equal(rows, [sources, -sources])
    np.testing.assert_array_equal(outliers.replace_particles(index, index < 6, index < 0), index)
