"""Targets, inputs and assertions for the tests of `sample`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rhmc_jax as rhmc
from rhmc_jax import frames
from rhmc_jax.frames.coupling import ConditionerWeights, Coupling
from rhmc_jax.frames.nonlinear import NonlinearFrame
from rhmc_jax.frames.sinh_arcsinh import SinhArcsinhFrame

KEY = jax.random.key(0)


def normal_logdensity(x, mean, sd):
    """Tests that use this function with the same shapes share a compilation."""
    return -0.5 * jnp.sum(((x - mean) / sd) ** 2)


def build_normal_args(mean=0.0, sd=1.0, dim=4, dtype=np.float32):
    return np.full(dim, mean, dtype), np.full(dim, sd, dtype)


def draw_uniform_starts(dim, count=512, seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, (count, dim)).astype(np.float32)


def flatten_leaves(tree, batch_axes=0):
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)]
    return np.concatenate([x.reshape(*x.shape[:batch_axes], -1) for x in leaves], axis=-1)


def compute_moment_errors(draws, mean, sd):
    """Return the largest z-score of a mean or variance, and the largest MCSE of a mean in sds.

    The standard errors come from the spread between particles, not from the library.
    """
    u = (np.asarray(draws, float) - mean) / sd
    averages = np.stack([u.mean(1), (u**2).mean(1) - 1])
    standard_error = averages.std(1, ddof=1) / np.sqrt(len(u))
    return np.abs(averages.mean(1) / standard_error).max(), standard_error[0].max()


def assert_matches_moments(result, mean, sd):
    """Converged, within 5 standard errors, which are at most 0.03 sd given 256 particles."""
    assert result.converged and result.problems == []
    draws = flatten_leaves(result.draws, 2)
    max_z_score, standard_error = compute_moment_errors(draws, mean, sd)
    assert max_z_score < (6.5 if draws.shape[-1] > 1000 else 5)
    assert len(draws) < 256 or standard_error <= 0.03
    # Control: the same draws shifted by 0.2 sd must fail.
    assert len(draws) < 256 or compute_moment_errors(draws + 0.2 * sd, mean, sd)[0] > 5


def assert_sampling_error(match, *args, **options):
    with pytest.raises(rhmc.SamplingError, match=match) as caught:
        rhmc.sample(KEY, *args, **options)
    assert not caught.value.result.converged
    return caught.value.result


def regression_logdensity(position, design, y):
    """Flat priors on the coefficients and on the last coordinate, the log of the noise sd."""
    residual = (y - design @ position[:-1]) * jnp.exp(-position[-1])
    return -0.5 * jnp.sum(residual**2) - len(y) * position[-1]


def build_regression_problem(count, dim, noise_sd, coefficient_scale=1.0, seed=0):
    """Return the args, and the exact posterior means and sds."""
    from scipy.special import digamma, polygamma

    rng = np.random.default_rng(seed)
    design = rng.normal(size=(count, dim)).astype(np.float32)
    y = (
        design @ (coefficient_scale * rng.normal(size=dim)) + noise_sd * rng.normal(size=count)
    ).astype(np.float32)
    coefficients, (residual_sum,), *_ = np.linalg.lstsq(design.astype(float), y.astype(float))
    degrees_of_freedom = count - dim
    variances = (
        residual_sum
        / (degrees_of_freedom - 2)
        * np.diag(np.linalg.inv(design.T.astype(float) @ design))
    )
    mean = np.append(coefficients, (np.log(residual_sum / 2) - digamma(degrees_of_freedom / 2)) / 2)
    return (
        (design, y),
        mean,
        np.sqrt(np.append(variances, polygamma(1, degrees_of_freedom / 2) / 4)),
    )


def build_random_frame(kind, dim, seed, dtype=np.float32):
    """A frame with random parameters. In a nonlinear one, coordinates 0 and 1 are the parents."""
    rng = np.random.default_rng(seed)

    def draw_small_values(*shape):
        return (0.15 * rng.normal(size=shape)).astype(dtype)

    diagonal = frames.Diagonal(draw_small_values(dim), np.exp(draw_small_values(dim)))
    if kind == "diagonal":
        return diagonal
    if kind == "low rank":
        return frames.LowRank(
            diagonal, np.linalg.qr(draw_small_values(dim, 2))[0], np.exp(2 * draw_small_values(2))
        )
    dense = frames.Dense(
        draw_small_values(dim), np.tril(draw_small_values(dim, dim), -1) + np.diag(diagonal.scale)
    )
    if kind == "dense":
        return dense
    parent_mask = np.zeros((3, dim), dtype)
    parent_mask[:2, 2:] = 1
    parents = np.int32([0, 1, 0])[:, None] * np.ones(dim, np.int32)
    coupling = Coupling(
        parents, parent_mask, parent_mask, ConditionerWeights(*draw_small_values(6, 4, dim))
    )
    return frames.Composed(
        NonlinearFrame(diagonal, coupling, SinhArcsinhFrame(*(3 * draw_small_values(3, dim)))),
        dense,
    )
