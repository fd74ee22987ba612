"""NumPy targets and states for the unit tests of adaptation and sampling. Nothing is compiled."""

import jax
import numpy as np

from rhmc_jax.adaptation import burn_in
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.base import Point
from rhmc_jax.kernels.synchronous import EnsembleState, TransitionCounts, TransitionResult


def draw_normal_columns(dim, count, seed=0):
    return np.random.default_rng(seed).standard_normal((dim, count), np.float32)


def build_uniform_weights(count):
    return np.full(count, 1 / count, np.float32)


def evaluate_gaussian(positions, factor=None, mean=0.0):
    """Evaluate N(mean, factor·factorᵀ) in float64, and round the results to float32."""
    factor = np.eye(len(positions)) if factor is None else factor
    z = np.linalg.solve(factor, positions - mean)
    values = (positions, -(z**2).sum(axis=0) / 2, -np.linalg.solve(factor.T, z))
    return Evaluation(*map(np.float32, values))


def evaluate_funnel(positions):
    """Coordinate 0 is standard normal, and is the log of the sd of the other coordinates."""
    log_sd, children = positions[0], positions[1:] * np.exp(-positions[0])
    logdensity = -(log_sd**2) / 2 - (children**2 / 2 + log_sd).sum(axis=0)
    gradient = np.vstack([(children**2 - 1).sum(axis=0) - log_sd, -children * np.exp(-log_sd)])
    return Evaluation(positions, logdensity, gradient)


def draw_funnel(dim, count, seed=0):
    positions = draw_normal_columns(dim, count, seed)
    positions[1:] *= np.exp(positions[0])
    return positions


def build_warmup_state(particles, num_warmup=None):
    ensemble = EnsembleState(Point(particles, particles), np.zeros(2, np.uint32), np.uint32(0))
    layout = Layout.infer(particles.position[:, 0])
    nonlinear = burn_in.allocate_nonlinear_frame(particles)
    return call_in_numpy(burn_in.init_warmup, layout, ensemble, nonlinear, num_warmup)


def build_transition_result(frame, ensemble, particles, iteration_count=1):
    """The result of `iteration_count` accepted transitions that end at `particles`."""
    ones = np.ones_like(particles.logdensity)
    counts = TransitionCounts(ones, 0.9 * ones, *[0 * ones] * 4)
    point = jax.tree.map(np.asarray, frame.build_point(particles))
    return TransitionResult(ensemble._replace(point=point), np.stack(counts) * int(iteration_count))
