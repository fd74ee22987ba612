"""All entry points share one step loop and one generator, and both drivers use `lax.scan`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import KEY, draw_uniform_starts

import rhmc_jax as rhmc
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.jaxprs import iterate_equations
from rhmc_jax.core.prng import RandomStream, draw_transition_noise
from rhmc_jax.frames.base import Point
from rhmc_jax.kernels import asynchronous, synchronous
from rhmc_jax.kernels.transition import METROPOLIS, advance_trajectory

SETTINGS = {"times": rhmc.times.Triangular(2.0), "step_size": 0.5}


class FunctionCalled(Exception):
    """Aborts the trace, so that no patched program is compiled or cached."""


def compute_logdensity(x):
    return 54321 - jnp.sum(x**2) / 2  # a program that no other module has traced


def call_run():
    return rhmc.run(KEY, compute_logdensity, draw_uniform_starts(4), num_iterations=3, **SETTINGS)


def call_kernel():
    algorithm = rhmc.kernel(compute_logdensity, **SETTINGS)
    return algorithm.step(KEY, algorithm.init(np.zeros(4)))


def call_sample():
    return rhmc.sample(KEY, compute_logdensity, particles=draw_uniform_starts(4))


def get_scan_lengths(closed_jaxpr):
    equations = iterate_equations(closed_jaxpr.jaxpr)
    return [each.params["length"] for each in equations if each.primitive.name == "scan"]


@pytest.mark.parametrize("function", [advance_trajectory, draw_transition_noise])
@pytest.mark.parametrize("call_entry_point", [call_run, call_kernel, call_sample])
def test_entry_point_calls_the_shared_function(monkeypatch, call_entry_point, function):
    def raise_called(*args, **kwargs):
        raise FunctionCalled

    for name, module in list(sys.modules.items()):
        if name.startswith("rhmc_jax.") and vars(module).get(function.__name__) is function:
            monkeypatch.setattr(module, function.__name__, raise_called)
    with pytest.raises(FunctionCalled):
        call_entry_point()


def test_synchronous_driver_scans_over_draws():
    def evaluate_point(z):
        evaluation = Evaluation(z, -jnp.sum(z**2, axis=0) / 2, -z)
        return Point(evaluation, evaluation)

    def run_driver(z):
        parameters = synchronous.KernelParameters(0.5, jnp.ones(16), 2, 3.0, METROPOLIS)
        stream, counts = RandomStream(jax.random.key_data(KEY), 0), np.ones(7, np.int32)
        return synchronous.run_transitions(
            evaluate_point, evaluate_point(z), parameters, stream, counts
        )

    assert 7 in get_scan_lengths(jax.make_jaxpr(run_driver)(draw_uniform_starts(4, 16).T))


@pytest.mark.parametrize(
    ("max_steps", "expected_length"), [(None, asynchronous.ROUNDS_PER_TRAJECTORY), (37, 37)]
)
def test_asynchronous_driver_scans_over_rounds(max_steps, expected_length):
    # These traces complete and are cached, so their shape must differ from that in `call_run`.
    run_driver = functools.partial(
        rhmc.run, KEY, compute_logdensity, num_iterations=3, max_steps=max_steps, **SETTINGS
    )
    assert expected_length in get_scan_lengths(
        jax.make_jaxpr(run_driver)(draw_uniform_starts(4, 16))
    )
