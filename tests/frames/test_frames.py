"""Frames are bijections, and their closed-form derivatives match autodiff."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import build_random_frame

from rhmc_jax.backends.cpu.executor import call_in_numpy
from rhmc_jax.core.density import Evaluation
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.base import pull_back_evaluation
from rhmc_jax.frames.sinh_arcsinh import SinhArcsinhFrame

FRAME_KINDS = ["diagonal", "low rank", "dense", "nonlinear"]


class MinimalFrame(NamedTuple):
    """Exposes only `forward` and `inverse`, so its derivatives must come from autodiff."""

    frame: Any

    def forward(self, z):
        return self.frame.forward(z)

    def inverse(self, x):
        return self.frame.inverse(x)


def build_frame(kind, seed):
    return build_random_frame(kind, 5, seed, np.float64)


def draw_evaluation(seed):
    position, gradient = np.random.default_rng(seed).normal(size=(2, 5, 20))
    return Evaluation(position, position[0], gradient)


def assert_leaves_close(actual, expected):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-9)


@jax.jit
def compute_round_trip(frame, z):
    x, log_det_jacobian = frame.forward(z)
    jacobians = jax.vmap(jax.jacfwd(lambda v: frame.forward(v[:, None])[0][:, 0]), 1)(z)
    return x, log_det_jacobian, frame.inverse(x), jacobians


@pytest.mark.parametrize("kind", FRAME_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_inverse_and_log_det_jacobian_are_consistent_with_forward(kind, seed):
    z = np.random.default_rng(seed).normal(size=(5, 20))
    with jax.enable_x64():
        outputs = jax.device_get(compute_round_trip(build_frame(kind, seed), z))
    x, log_det_jacobian, recovered, jacobians = outputs
    np.testing.assert_allclose(recovered, z, atol=1e-9)
    assert np.abs(x - z).max() > 0.1
    assert np.ptp(np.linalg.slogdet(jacobians)[1] - log_det_jacobian) < 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_nonlinear_pull_back_matches_autodiff(seed):
    nonlinear, evaluation = build_frame("nonlinear", seed).outer, draw_evaluation(seed)
    adapted = AdaptedFrame(nonlinear.standardization, nonlinear, np.True_)
    with jax.enable_x64():
        expected = jax.jit(pull_back_evaluation)(MinimalFrame(nonlinear), evaluation)
        for call in (call_in_numpy, lambda function, *args: jax.jit(function)(*args)):
            actual = call(AdaptedFrame.pull_back_nonlinear, adapted, evaluation)
            assert_leaves_close(actual, expected)


@pytest.mark.parametrize("name", ["diagonal", "low rank", "dense", "coupling", "skew"])
def test_layer_with_only_forward_and_inverse_matches_the_closed_form_pull_back(name):
    nonlinear, evaluation = build_frame("nonlinear", 0).outer, draw_evaluation(0)
    layer = build_frame(name, 0) if name in FRAME_KINDS else getattr(nonlinear, name)
    assert hasattr(layer, "pull_back_gradient") or hasattr(layer, "pull_back_evaluation")
    with jax.enable_x64():
        actual = jax.jit(pull_back_evaluation)(MinimalFrame(layer), evaluation)
    assert_leaves_close(actual, call_in_numpy(pull_back_evaluation, layer, evaluation))


@jax.jit
def differentiate_inverse_by_autodiff(layer, x):
    def differentiate_by_x(function):
        return lambda layer, x: jax.jvp(lambda x: function(layer, x), (x,), (jnp.ones_like(x),))[1]

    def compute_jet(layer, x):
        compute_slope = differentiate_by_x(SinhArcsinhFrame.inverse)
        return [
            layer.inverse(x),
            compute_slope(layer, x),
            differentiate_by_x(compute_slope)(layer, x),
        ]

    tangents = (SinhArcsinhFrame(*np.outer(row, np.ones(5))) for row in np.eye(3))
    by_parameters = [
        jax.jvp(lambda each: compute_jet(each, x), (layer,), (tangent,))[1] for tangent in tangents
    ]
    return compute_jet(layer, x), differentiate_by_x(compute_jet)(layer, x), by_parameters


@pytest.mark.parametrize("seed", range(3))
def test_sinh_arcsinh_inverse_derivatives_match_autodiff(seed):
    layer, x = build_frame("nonlinear", seed).outer.skew, draw_evaluation(seed).position
    with jax.enable_x64():
        expected = differentiate_inverse_by_autodiff(layer, x)
    assert_leaves_close(call_in_numpy(SinhArcsinhFrame.differentiate_inverse, layer, x), expected)
