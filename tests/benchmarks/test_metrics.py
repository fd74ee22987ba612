import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks.metrics import StreamingEvaluator, compute_errors
from benchmarks.targets import load_target
from benchmarks.targets.target import ReferenceMoments, make_target
from benchmarks.warmup import observe_warmup

STANDARD_NORMAL = make_target(
    "standard", None, (), ReferenceMoments(np.zeros(1), np.ones(1), np.sqrt([2.0]))
)


def simulate_ar1(seed, chain_count, draw_count, rho):
    """Simulate stationary AR(1) chains with standard normal marginals."""
    noise = np.random.default_rng(seed).normal(size=(chain_count, draw_count, 1))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


def evaluate_draws(draws, chunk_count=1):
    evaluator = StreamingEvaluator(STANDARD_NORMAL, len(draws))
    for chunk in np.array_split(draws, chunk_count, axis=1):
        evaluator.add_draws(chunk)
    return evaluator


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rho", [0.6, -0.8])
@pytest.mark.parametrize(
    ("chain_count", "draw_count", "batch_count"), [(2048, 400, 2048), (4, 100_000, 512)]
)
def test_ess_is_the_minimum_over_moments(seed, rho, chain_count, draw_count, batch_count):
    # The squares have autocorrelation ρ², so they have the lower ESS when ρ is negative.
    mean_ess, square_ess = (1 - rho) / (1 + rho), (1 - rho**2) / (1 + rho**2)
    efficiency = evaluate_draws(
        simulate_ar1(seed, chain_count, draw_count, rho), chunk_count=7
    ).estimate_efficiency()
    tolerance = 4 * np.sqrt(2 / batch_count)  # Four standard errors of a variance.
    assert efficiency.is_converged
    assert efficiency.ess_per_draw == pytest.approx(min(mean_ess, square_ess), rel=tolerance)
    assert efficiency.ess_per_draw != pytest.approx(max(mean_ess, square_ess), rel=tolerance)
    assert efficiency.compute_cost(3) == pytest.approx(3 / efficiency.ess_per_draw)


@pytest.mark.parametrize(("chain_count", "draw_count"), [(2048, 50), (4, 2000)])
def test_ess_is_not_converged_for_a_short_run(chain_count, draw_count):
    assert (
        not evaluate_draws(simulate_ar1(0, chain_count, draw_count, 0.95))
        .estimate_efficiency()
        .is_converged
    )


@pytest.mark.parametrize(("chain_count", "draw_count"), [(2048, 200), (4, 20_000)])
def test_ess_is_not_converged_with_small_constant_chain_offsets(chain_count, draw_count):
    """Each batch has an apparent ESS of about 20 or more, regardless of its length."""
    offsets = 0.2 * (-1.0) ** np.arange(chain_count)[:, None, None]
    assert (
        not evaluate_draws(simulate_ar1(0, chain_count, draw_count, 0.0) + offsets)
        .estimate_efficiency()
        .is_converged
    )


def test_metrics_are_independent_of_chunking():
    draws = simulate_ar1(0, 16, 3000, 0.5)
    unchunked, streamed = evaluate_draws(draws), evaluate_draws(draws, chunk_count=41)
    assert streamed.estimate_efficiency() == pytest.approx(unchunked.estimate_efficiency())
    assert streamed.compute_errors() == pytest.approx(compute_errors(STANDARD_NORMAL, draws))


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_padding_is_ignored_on_host_and_device(to_array):
    target = load_target("funnel")
    draws = simulate_ar1(0, 16 * target.dim, 600, 0.5).reshape(16, target.dim, -1).swapaxes(1, 2)
    unpadded, padded = StreamingEvaluator(target, 16), StreamingEvaluator(target, 16)
    unpadded.add_draws(draws)
    for chunk in np.split(draws, 3, axis=1):
        padded.add_draws(
            to_array(np.pad(chunk, [(0, 0), (0, 5), (0, 0)], constant_values=np.nan)), 200
        )
    assert padded.estimate_efficiency() == pytest.approx(unpadded.estimate_efficiency(), rel=1e-4)
    assert padded.compute_errors() == pytest.approx(unpadded.compute_errors(), rel=1e-4)


def test_errors_are_in_units_of_the_reference_sd():
    errors = compute_errors(STANDARD_NORMAL, np.array([[-1.0], [2.0]]))
    assert errors == pytest.approx((0.5, 0.5, 1.25 / np.sqrt(2)))
    assert not compute_errors(
        STANDARD_NORMAL, np.array([[-1.0], [np.nan]])
    ).is_within_coarse_tolerance


def test_cold_start_count_is_at_the_first_round_that_passes():
    target, counts = load_target("gaussian"), []
    starts = np.random.default_rng(0).uniform(-2, 2, (256, target.dim)).astype(np.float32)
    problem = (jax.random.key(0), target.logdensity, target.args, starts)
    assert observe_warmup(*problem, lambda count, _: counts.append(count)) is None
    assert observe_warmup(*problem, lambda count, _: count > counts[1]) == counts[2]


def test_invalid_draw_shape_raises_value_error():
    with pytest.raises(ValueError, match="expected \\(4, draws, 1\\)"):
        StreamingEvaluator(STANDARD_NORMAL, 4).add_draws(np.zeros((10, 4, 1)))
