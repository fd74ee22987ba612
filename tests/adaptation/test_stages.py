"""Every stage computes the same update in NumPy and under `jax.jit`."""

import chex
import jax
import numpy as np
import pytest
from adaptation_support import (
    build_transition_result,
    build_warmup_state,
    draw_funnel,
    evaluate_funnel,
)
from sampler_support import KEY, build_normal_args, normal_logdensity

import rhmc_jax as rhmc
from rhmc_jax.adaptation import burn_in, inspection, nonlinear_fit, secondary_modes, tuning
from rhmc_jax.adaptation.stage import update_schedule
from rhmc_jax.backends import platform
from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.kernels.synchronous import TransitionRequest
from rhmc_jax.sampling.warmup import STAGES

MODULES = (burn_in, tuning, inspection, nonlinear_fit, secondary_modes)

pytestmark = pytest.mark.slow


def serve_request(stage, state, seed):
    request = call_in_numpy(stage.request, state)
    if not isinstance(request, TransitionRequest):
        return evaluate_funnel(request)
    particles = evaluate_funnel(draw_funnel(3, 256, seed))
    return build_transition_result(request.frame, request.ensemble, particles)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__.split(".")[-1])
def test_update_keeps_shapes_and_dtypes_and_agrees_with_jit(module):
    assert {each.STAGE for each in MODULES} == set(STAGES)
    stage, state = module.STAGE, build_warmup_state(evaluate_funnel(draw_funnel(3, 256)))
    if module is not burn_in:
        state = update_schedule(state, round_count=np.int32(1))  # round 0 has no transition
        state = call_in_numpy(tuning.begin_tuning, state, np.float32(1))
        state = state._replace(abandoned=evaluate_funnel(draw_funnel(3, 256, 9) + 1))
    state = state if stage.init is None else call_in_numpy(stage.init, state)
    compiled = platform.jit(stage.update)
    for seed in range(1, 4):
        response = serve_request(stage, state, seed)
        expected, actual = call_in_numpy(stage.update, state, response), compiled(state, response)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, expected, actual)
        chex.assert_trees_all_close(actual, expected, rtol=2e-3, atol=2e-3)
        state = expected


def test_plain_and_jitted_sample_spend_the_same_warmup_gradients():
    def count_gradients(key):
        args = build_normal_args(3, [0.1, 1, 3, 10])
        result = rhmc.sample(key, normal_logdensity, np.zeros(4), args=args, nonlinear=False)
        return result.warmup_gradients, result.converged

    compiled = jax.jit(count_gradients)
    for key in jax.random.split(KEY, 3):
        assert compiled(key) == (count_gradients(key)[0], True)
