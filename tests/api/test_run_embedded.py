"""`run` inside JAX's transformations, and on other devices."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper_support import KEY, MAX_Z_SCORE, compute_max_z_score, draw_normals, normal_logdensity

import rhmc_jax as rhmc
from rhmc_jax import times

SETTINGS = {"times": times.Triangular(2.0), "num_iterations": 5, "step_size": 0.4}
START = draw_normals(64, 2)


def run_with_defaults(key, particles, mean, **changes):
    return rhmc.run(key, normal_logdensity, particles, args=(mean,), **SETTINGS | changes)


def test_vmap_agrees_with_separate_calls():
    def compute_records(key, mean, scale):
        return run_with_defaults(
            key, START, mean, times=times.Triangular(scale), record=True
        ).records

    batch = jax.random.split(KEY, 3), draw_normals(3), np.float32([1, 2, 9])
    with jax.checking_leaks():
        batched = jax.jit(jax.vmap(compute_records))(*batch)
    np.testing.assert_allclose(
        batched, [compute_records(*row) for row in zip(*batch, strict=True)], atol=1e-4
    )


def test_scan_agrees_with_a_loop():
    def step(particles, inputs):
        return run_with_defaults(inputs[0], particles, inputs[1]).particles, None

    inputs, expected = (jax.random.split(KEY, 3), draw_normals(3)), START
    for row in zip(*inputs, strict=True):
        expected, _ = step(expected, row)
    np.testing.assert_allclose(jax.lax.scan(step, START, inputs)[0], expected, atol=1e-4)


def test_max_steps_changes_no_draw_and_exceeding_it_is_reported():
    unbounded = run_with_defaults(KEY, START, 1.0)
    steps = np.asarray(unbounded.needed_gradients) - 1
    bound = int(np.median(steps))
    with pytest.raises(RuntimeError, match=f"{np.sum(steps > bound)} of 64 .* max_steps"):
        run_with_defaults(KEY, START, 1.0, max_steps=bound)

    def sum_particles(mean):
        output = run_with_defaults(KEY, START, mean, max_steps=bound, record=True)
        return output.particles.sum(), output

    gradient, output = jax.jit(jax.grad(sum_particles, has_aux=True))(1.0)
    is_completed = np.asarray(output.completed)
    np.testing.assert_array_equal(is_completed, steps <= bound)
    np.testing.assert_allclose(
        output.particles[is_completed], unbounded.particles[is_completed], atol=1e-5
    )
    assert (
        np.isnan(output.particles[~is_completed]).all()
        and np.isnan(output.records[~is_completed]).all()
    )
    assert np.isnan(gradient)


def test_reverse_mode_agrees_with_finite_differences():
    def compute_loss(parameters):
        settings = SETTINGS | {"max_steps": 30, "record": True, "persistence": 0.3}
        output = rhmc.run(
            KEY, normal_logdensity, np.float64(START), args=tuple(parameters), **settings
        )
        return jnp.mean(jnp.sin(output.particles)) + jnp.mean(output.records**2)

    with jax.enable_x64():
        point, loss_and_gradient = (
            np.array([0.5, 1.5]),
            jax.jit(jax.value_and_grad(compute_loss)),
        )
        differences = [
            (loss_and_gradient(point + h)[0] - loss_and_gradient(point - h)[0]) / 2e-7
            for h in 1e-7 * np.eye(2)
        ]
        np.testing.assert_allclose(loss_and_gradient(point)[1], differences, rtol=1e-6)


@pytest.mark.slow
def test_forward_mode_needs_no_bound():
    def compute_loss(mean, **changes):
        return run_with_defaults(KEY, START, mean, **changes).particles.mean()

    np.testing.assert_allclose(
        jax.jacfwd(compute_loss)(1.0), jax.grad(compute_loss)(1.0, max_steps=30), rtol=1e-4
    )


@pytest.mark.slow
def test_the_unadjusted_derivative_estimates_that_of_the_expectation():
    def compute_final_position(mean, key):
        return run_with_defaults(key, START[:1], mean, max_steps=25, adjust=False).particles[0, 0]

    def compute_leapfrog_cosine(tau):
        count = np.ceil(tau / 0.4)
        return np.cos(count * np.arccos(1 - (tau / count) ** 2 / 2))

    slopes = jax.jit(jax.vmap(jax.grad(compute_final_position), (None, 0)))(
        0.0, jax.random.split(KEY, 4000)
    )
    tau = 2 * (1 - np.sqrt((np.arange(10_000) + 0.5) / 10_000))
    assert compute_max_z_score(slopes, 1 - compute_leapfrog_cosine(tau).mean() ** 5) < MAX_Z_SCORE


@pytest.mark.parametrize("max_steps", [None, 30])
def test_lowers_for_tpu_without_double_precision(max_steps):
    frame = rhmc.frames.Dense(np.zeros(2), np.eye(2))
    traced = jax.jit(
        lambda *a: run_with_defaults(*a, frame=frame, record=True, max_steps=max_steps)
    )
    exported = jax.export.export(traced, platforms=["tpu"])(KEY, START, 1.0)
    assert exported.platforms == ("tpu",)
    assert "f64" not in exported.mlir_module()


@pytest.mark.slow
def test_sharded_particles():
    test_directory = Path(__file__).parent
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-W", "error", test_directory / "sharded_run.py"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
