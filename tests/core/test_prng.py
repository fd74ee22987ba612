"""The generator matches JAX's Threefry, and its outputs have the documented distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from rhmc_jax.core import prng

FLOAT32 = np.dtype("f4")


def build_stream(seed, iteration, impl="threefry2x32"):
    return prng.RandomStream(jax.random.key_data(jax.random.key(seed, impl=impl)), iteration)


@pytest.mark.parametrize("seed", range(3))
def test_threefry_matches_jax(seed):
    rng = np.random.default_rng(seed)
    key, counter = (rng.integers(2**32, size=shape, dtype=np.uint32) for shape in [2, (2, 50)])
    actual = jax.jit(prng.threefry)(tuple(key), tuple(counter))
    np.testing.assert_array_equal(actual, threefry_2x32(tuple(key), counter))


@pytest.mark.parametrize(
    ("impl", "dtype"), [("threefry2x32", "f4"), ("threefry2x32", "f8"), ("rbg", "f4")]
)
def test_outputs_have_the_expected_distributions_and_are_uncorrelated(impl, dtype):
    shape, dtype = (3, 20_000), np.dtype(dtype)
    with jax.enable_x64(dtype == np.float64):
        streams = [build_stream(*indices, impl) for indices in [(0, 0), (0, 1), (1, 0)]]
        tables = [prng.draw_transition_noise(stream, shape, dtype) for stream in streams]
        signed = np.asarray(prng.draw_uniforms(streams[0], shape, dtype)[1])
    normal, uniform = map(np.concatenate, zip(*tables, strict=True))
    assert normal.dtype == uniform.dtype == signed.dtype == dtype
    # A significance level of 1e-4 corresponds to 3.9 standard errors.
    assert stats.kstest(normal.ravel(), "norm").pvalue > 1e-4
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-4
    assert stats.kstest(signed.ravel(), "uniform", (-1, 2)).pvalue > 1e-4
    assert stats.kstest(1.05 * normal.ravel(), "norm").pvalue < 1e-4
    rows = np.concatenate([normal, np.abs(normal), np.log(uniform)])
    correlations = np.corrcoef([*rows, *np.roll(rows, 1, axis=1)]) - np.eye(2 * len(rows))
    assert np.abs(correlations).max() * rows.shape[1] ** 0.5 < 4.5


def test_shard_draws_its_columns_of_the_unsharded_table():
    stream = build_stream(0, 7)
    unsharded = prng.draw_transition_noise(stream, (3, 64), FLOAT32)
    shard = prng.draw_transition_noise(stream._replace(first_particle=48), (3, 16), FLOAT32)
    for actual, expected in zip(shard, unsharded, strict=True):
        np.testing.assert_allclose(actual, expected[:, 48:], rtol=1e-6)


@pytest.mark.parametrize(
    ("word", "expected_uniform", "expected_normal"),
    [
        (0, 2.0**-32, np.sqrt(64 * np.log(2)) * np.pi * 2.0**-33),
        (2**31 - 1, 0.5, np.sqrt(2 * np.log(2))),
        (2**31, 0.5, -np.sqrt(2 * np.log(2))),
        (2**32 - 1, 1 - 2.0**-24, -(2**-11.5) * np.pi * 2.0**-33),
    ],
)
def test_extreme_words_give_finite_numbers(monkeypatch, word, expected_uniform, expected_normal):
    """Each word has a distinct `expected_normal`, so a stale jit cache entry fails the test."""
    monkeypatch.setattr(prng, "threefry", lambda *_: (jnp.full((3, 1), np.uint32(word)),) * 2)
    # A new closure over the undecorated function neither reads nor fills the shared jit cache.
    draw_noise = prng.draw_transition_noise.__wrapped__
    normal, uniform = jax.jit(lambda stream: draw_noise(stream, (1, 1), FLOAT32))(
        build_stream(0, 0)
    )
    np.testing.assert_array_equal(uniform, np.float32(expected_uniform))
    np.testing.assert_allclose(normal, expected_normal, rtol=1e-5)
