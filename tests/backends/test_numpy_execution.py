"""Execution in NumPy: `call_in_numpy`, the size limit on it, and dispatch on the arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_support import build_normal_args, normal_logdensity

from rhmc_jax.backends.cpu.executor import MAX_NUMPY_SIZE, CpuExecutor, call_in_numpy
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core import arrays
from rhmc_jax.core.arrays import xp
from rhmc_jax.core.density import Density
from rhmc_jax.core.trees import Layout


def duplicate_values(x):
    return xp.concatenate([x, x])


@pytest.mark.parametrize(
    ("num_particles", "expected_type"),
    [(MAX_NUMPY_SIZE // 4, np.ndarray), (MAX_NUMPY_SIZE // 4 + 1, jax.Array)],
)
def test_ensemble_size_selects_numpy_or_xla(num_particles, expected_type):
    density = Density.trace(normal_logdensity, Layout.infer(np.zeros(4, "f")), build_normal_args())
    executor = CpuExecutor(density, ParticleSharding(), num_particles, is_traced=False)
    assert isinstance(executor.call(duplicate_values, np.ones(3, "f")), expected_type)


def test_namespace_dispatches_on_its_arguments():
    on_host, on_device = np.ones(3, "f"), jnp.ones(3)
    assert isinstance(duplicate_values(on_host), np.ndarray)
    assert isinstance(duplicate_values(on_device), jax.Array)
    assert isinstance(xp.concatenate([on_host, on_device]), jax.Array)
    assert isinstance(call_in_numpy(duplicate_values, on_device), np.ndarray)


def test_exception_in_numpy_does_not_affect_later_dispatch():
    with pytest.raises(ValueError, match="reshape"):
        call_in_numpy(lambda x: xp.reshape(x, 7), np.ones(3))
    assert isinstance(duplicate_values(jnp.ones(3)), jax.Array)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outputs_keep_the_input_precision(dtype):
    scaled, index = call_in_numpy(lambda x: (x * np.arange(3), x.argmax()), np.ones(3, dtype))
    assert (scaled.dtype, index.dtype) == (dtype, np.int32)


def test_cholesky_returns_nan_only_for_the_matrix_that_is_not_positive_definite():
    factors = call_in_numpy(arrays.cholesky, np.float32([4 * np.eye(2), -np.eye(2)]))
    np.testing.assert_array_equal(factors[0], 2 * np.eye(2))
    assert np.isnan(factors[1]).all()
