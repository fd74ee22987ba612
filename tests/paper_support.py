"""Targets and error metrics for the tests of the paper's algorithms."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from rhmc_jax import times

TIME_DISTRIBUTIONS = [times.Triangular, times.Exponential, times.EndpointTriangular, times.Fixed]
KEY = jax.random.key(0)
MAX_Z_SCORE = 5  # standard errors: a correct result fails one comparison in two million
MIN_CONTROL_Z_SCORE = 10  # standard errors by which an incorrect control must deviate


def normal_logdensity(x, mean=0.0, variance=1.0):
    return -0.5 * jnp.sum((x - mean) ** 2 / variance)


def draw_normals(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def compute_max_z_score(values, expected):
    """The largest error of a mean over the leading axis from `expected`, in standard errors."""
    values = np.asarray(values, np.float64)
    return np.max(np.abs(values.mean(0) - expected) / values.std(0) * np.sqrt(len(values)))


@contextlib.contextmanager
def record_compilations():
    """Yield a list with an entry for each compilation, including those of eager operations."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
