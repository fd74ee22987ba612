import jax
import numpy as np
import pytest

from benchmarks.metrics import compute_errors
from benchmarks.targets import MissingDataError, exact, load_target
from benchmarks.targets.posteriordb import sblrc_logdensity

DRAW_COUNT = 20_000


def draw_exact_samples(target):
    z = np.random.default_rng(0).normal(size=(DRAW_COUNT, target.dim))
    if target.name == "gaussian":
        return z @ np.linalg.inv(target.args[0])
    if target.name == "banana":
        return np.column_stack([10 * z[:, 0], 3 * (z[:, 0] ** 2 - 1) + z[:, 1]])
    return np.column_stack([3 * z[:, 0], z[:, 1:] * np.exp(1.5 * z[:, :1])])


def compute_stein_error(target, draws):
    """Return the maximum deviation of E[x·∇log p] from −1, in standard errors."""
    scores = jax.vmap(jax.grad(lambda x: target.logdensity(x, *target.args)))(draws)
    terms = np.asarray(scores) * draws + 1
    return np.max(np.abs(terms.mean(0)) / terms.std(0)) * np.sqrt(len(draws))


@pytest.mark.parametrize("name", ["gaussian", "banana", "funnel"])
def test_density_and_reference_moments_match_exact_draws(name):
    target = load_target(name)
    draws = draw_exact_samples(target)
    assert compute_errors(target, draws).moment_error < 4.5 / np.sqrt(
        DRAW_COUNT
    )  # In standard errors.
    assert compute_errors(target, 1.1 * draws).moment_error > 4.5 / np.sqrt(DRAW_COUNT)
    assert compute_stein_error(target, draws) < 4.5 < compute_stein_error(target, 1.5 * draws)


def test_regression_moments_match_quadrature_of_the_density():
    rng = np.random.default_rng(0)
    design = 0.05 * rng.normal(size=(40, 1))  # Weak enough for the prior to matter.
    y = rng.normal(5 * design[:, 0], 4)
    reference = exact.compute_regression_moments(
        design, y, 0.0, 10.0, lambda s: np.exp(-(s**2) / 200)
    )
    points = exact.make_grid(np.linspace(-70, 70, 141), np.linspace(0, 3, 101))
    weights = jax.nn.softmax(jax.vmap(lambda x: sblrc_logdensity(x, design, y))(points))
    mean = np.average(points, 0, weights)
    np.testing.assert_allclose(mean, reference.mean, atol=1e-3)
    np.testing.assert_allclose(
        np.average((points - mean) ** 2, 0, weights), reference.sd**2, rtol=1e-3
    )
    assert abs(exact.compute_regression_moments(design, y).sd[0] / reference.sd[0] - 1) > 0.1


def test_a_permuted_target_is_the_same_posterior():
    target = load_target("funnel")
    permuted_target = target.permute_coordinates(1)
    draws = draw_exact_samples(target)[:100]
    permuted_draws = draws[:, np.argsort(permuted_target.args[0])]
    assert not np.array_equal(permuted_target.sd, target.sd)
    assert permuted_target.logdensity(
        permuted_draws[0], *permuted_target.args
    ) == target.logdensity(draws[0])
    assert compute_errors(permuted_target, permuted_draws) == pytest.approx(
        compute_errors(target, draws)
    )
    assert target.permute_coordinates(2).logdensity is permuted_target.logdensity


def test_missing_data_and_unknown_names_raise_descriptive_errors(tmp_path):
    with pytest.raises(MissingDataError, match="requires a data directory"):
        load_target("garch", None)
    with pytest.raises(MissingDataError, match=r"diamonds\.json\.zip does not exist"):
        load_target("diamonds", tmp_path)
    with pytest.raises(ValueError, match="unknown target 'bananas'"):
        load_target("bananas")
