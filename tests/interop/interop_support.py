"""Fixtures and statistics for the tests of constraints and adapters."""

import contextlib

import jax
import numpy as np

KEY = jax.random.key(0)
MAX_Z_SCORE = 4.5  # standard errors: among 50 comparisons, a false positive once in 3,000 runs

_rng = np.random.default_rng(0)
GROUPS = list("abcd")
GROUP = np.repeat(np.arange(4), 6)
Y = 1 + np.array([-2, -0.5, 0.7, 2])[GROUP] + 0.8 * _rng.normal(size=24)
COUNTS = np.array([9, 4, 2])


def compute_mean_and_error(values):
    """Estimate the standard error from independent chains, or batches, on the leading axis."""
    means = np.asarray(values, float).mean(axis=1)
    return means.mean(axis=0), means.std(axis=0, ddof=1) / len(means) ** 0.5


def compute_moment_z_score(draws, mean, variance):
    """Return the maximum error of the first two moments, in standard errors."""
    pairs = (draws, mean), ((np.asarray(draws) - mean) ** 2, variance)
    scores = []
    for values, expected in pairs:
        estimate, error = compute_mean_and_error(values)
        scores.append((estimate - expected) / error)
    return np.max(np.abs(scores))


def compute_chain_z_scores(draws, chain, batches=50):
    """Return each variable's maximum z-score against one long chain of another sampler."""
    max_scores = {}
    for name, reference in chain.items():
        reference = np.reshape(reference, (batches, -1, *np.shape(reference)[1:]))
        centre, scores = reference.mean(axis=(0, 1)), []
        for power in (1, 2):
            a, a_error = compute_mean_and_error((np.asarray(draws[name]) - centre) ** power)
            b, b_error = compute_mean_and_error((reference - centre) ** power)
            scores.append((a - b) / np.hypot(a_error, b_error))
        max_scores[name] = np.max(np.abs(scores))
    return max_scores


@contextlib.contextmanager
def assert_no_compilation():
    compiled = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        jax.jit(lambda: 0)()
        assert compiled.pop(), "the listener must record a compilation"
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not compiled
