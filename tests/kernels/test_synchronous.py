"""The synchronous driver of `sample` leaves the target invariant in any frame."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import KEY, build_random_frame
from scipy import stats

from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.cpu.executor import choose_executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.base import Identity, evaluate_in_frame
from rhmc_jax.integrators import midpoint_kick
from rhmc_jax.kernels.synchronous import (
    EnsembleState,
    KernelParameters,
    TransitionCounts,
    TransitionRequest,
)
from rhmc_jax.kernels.transition import (
    METROPOLIS,
    UNADJUSTED,
    advance_trajectory,
    compute_energy,
    init_trajectory,
)

NUM_PARTICLES = 8192


def compute_funnel_logdensity(x):
    return -0.5 * (x[0] ** 2 + jnp.sum(x[1:] ** 2 * jnp.exp(-x[0]) + x[0]))


DENSITY = Density.trace(compute_funnel_logdensity, Layout.infer(np.zeros(4, "f")), ())


class FrameWithoutJacobian(NamedTuple):
    frame: Any

    def forward(self, z):
        return self.frame.forward(z)[0], jnp.zeros_like(z[0])

    def inverse(self, x):
        return self.frame.inverse(x)


def compute_invariance_error(frame, force_accept_threshold=METROPOLIS):
    """The maximum z-score of two moments per coordinate, 100 transitions after exact draws."""
    x = np.random.default_rng(0).normal(size=(4, NUM_PARTICLES)).astype("f")
    x[1:] *= np.exp(x[0] / 2)
    executor = choose_executor(DENSITY, ParticleSharding(), NUM_PARTICLES, x)
    adapted = AdaptedFrame(frame, None, np.False_)
    start = jax.jit(AdaptedFrame.build_point)(adapted, executor.evaluate(x))
    ensemble = EnsembleState(start, jax.random.key_data(KEY), np.uint32(0))
    parameters = KernelParameters(
        step_size=np.float32(0.7),
        step_size_multiplier=np.ones(NUM_PARTICLES, "f"),
        num_steps=np.int32(3),
        jitter_exponent=np.float32(3),
        force_accept_threshold=np.float32(force_accept_threshold),
    )
    request = TransitionRequest(adapted, ensemble, parameters, np.int32(1), np.int32(100))
    result = executor.run_transitions(request)
    assert np.mean(TransitionCounts(*result.counts).accepted) > 30
    x = np.array(result.ensemble.point.untransformed.position, float)
    x[1:] *= np.exp(-x[0].clip(-50) / 2)
    u = stats.norm.cdf(x) - 0.5
    errors = [u.mean(1) * 12**0.5, ((u**2).mean(1) - 1 / 12) * 180**0.5]
    return np.abs(errors).max() * NUM_PARTICLES**0.5


@pytest.mark.parametrize("kind", ["low rank", "dense", "nonlinear"])
def test_invariance_from_exact_draws(kind):
    assert compute_invariance_error(build_random_frame(kind, 4, 0)) < 4


def test_invariance_fails_without_metropolis_or_the_jacobian():
    assert compute_invariance_error(build_random_frame("dense", 4, 0), UNADJUSTED) > 6
    assert compute_invariance_error(FrameWithoutJacobian(build_random_frame("nonlinear", 4, 0))) > 6


@jax.jit
def integrate_trajectory(density, x, momentum, step_size, num_steps):
    """Return the final position, the final momentum and the energy error."""
    evaluate = functools.partial(
        evaluate_in_frame, functools.partial(evaluate_density, density), Identity()
    )
    start = init_trajectory(evaluate(x), momentum)
    end = advance_trajectory(midpoint_kick, evaluate, start, step_size, num_steps)
    energy_error = compute_energy(end.point, end.momentum) - start.initial_energy
    return end.point.transformed.position, end.momentum, energy_error


def test_midpoint_scheme_is_reversible_second_order_and_exact_on_a_shifted_normal():
    x, momentum = np.random.default_rng(0).normal(size=(2, 4, 64)).astype("f") / 2
    end, end_momentum, coarse_error = integrate_trajectory(DENSITY, x, momentum, 0.1, 4)
    recovered = integrate_trajectory(DENSITY, end, -end_momentum, 0.1, 4)[0]
    np.testing.assert_allclose(recovered, x, atol=1e-5)
    fine_error = integrate_trajectory(DENSITY, x, momentum, 0.05, 8)[2]
    assert 3.8 < np.linalg.norm(coarse_error) / np.linalg.norm(fine_error) < 4.2
    shifted = Density.trace(lambda x: -jnp.sum((x - 3) ** 2) / 2, DENSITY.layout, ())
    assert np.abs(integrate_trajectory(shifted, x, momentum, 2.0, 3)[2]).max() < 1e-4
