import math

import pytest

from benchmarks.table2 import log_concave, optimizers, strongly_convex

pytestmark = pytest.mark.slow


def test_mixing_time_exponents_match_theory_and_resonant_hmc_does_not_mix():
    alphas = [1e-1, 1e-2, 1e-4]
    times = strongly_convex.measure_mixing_times(alphas)
    assert times.pop("HMC, long time") == [math.inf] * 3
    for name, row in times.items():
        expected = -1 if name in ("overdamped Langevin", "HMC, short time") else -0.5
        # A Chebyshev cycle costs an extra factor of log(1/α).
        tolerance = 0.15 if "Chebyshev" in name else 0.05
        assert strongly_convex.fit_exponent(alphas, row) == pytest.approx(expected, abs=tolerance)


def test_log_concave_times_are_within_their_bounds():
    for row in log_concave.measure_mixing_times(30, [1e-1, 1e-2]):
        assert row.rhmc < row.rhmc_bound and row.langevin < row.langevin_bound
        assert row.rhmc < row.langevin
        assert row.rhmc_particles == pytest.approx(row.rhmc, rel=0.2)
        assert row.langevin_particles == pytest.approx(row.langevin, rel=0.2)


def test_hamiltonian_optimizer_uses_fewer_gradients_than_gradient_descent():
    for counts in optimizers.measure_gradient_counts().values():
        assert counts["Hamiltonian, growing T"] < counts["gradient descent"]
