"""Edge cases in which naive float32 sampling is silently wrong, with exact means and sds.

A moment that does not exist is NaN.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy import special, stats

import rhmc_jax as rhmc


class FitWithReference(NamedTuple):
    """A result, and the reference moments of its flattened position."""

    result: rhmc.Result
    mean: Any
    sd: Any
    kurtosis: Any = 3


@dataclasses.dataclass
class _LocationModel:
    y: np.ndarray

    def logdensity(self, x: Array) -> Array:
        return -0.5 * jnp.sum((self.y - x) ** 2)


def fit_edited_data(rng: np.random.Generator, key: Array) -> FitWithReference:
    model = _LocationModel(np.zeros(9))
    rhmc.sample(key, model.logdensity, 0.0)
    model.y += rng.normal(5, 1, 9)
    return FitWithReference(
        rhmc.sample(key, model.logdensity, 0.0, throw=False), model.y.mean(), 1 / 3
    )


def fit_large_integers(rng: np.random.Generator, key: Array) -> FitWithReference:
    def logdensity(x: Array, counts: Array) -> Array:
        return -0.5 * jnp.sum((jnp.log(counts) - x) ** 2)

    counts = rng.integers(10**9, 10**12, 25)
    result = rhmc.sample(key, logdensity, 0.0, args=(counts,), throw=False)
    return FitWithReference(result, np.log(counts).mean(), 0.2)


def fit_timestamps(rng: np.random.Generator, key: Array) -> FitWithReference:
    """The time span ranges from a minute, below float32's resolution, to a year."""

    def logdensity(slope: Array, times: Array, y: Array) -> Array:
        return -50 * jnp.sum((y - slope * (times - times[0]) / (times[-1] - times[0])) ** 2)

    x = np.linspace(0, 1, 200)
    y = 6 * x + 0.1 * rng.normal(size=200)
    args = (pd.Series(1.7e9 + 10 ** rng.uniform(1.8, 7.5) * x), pd.Series(y))
    result = rhmc.sample(key, logdensity, 0.0, args=args, throw=False)
    return FitWithReference(result, x @ y / (x @ x), 0.1 / np.linalg.norm(x))


def fit_underflow(rng: np.random.Generator, key: Array) -> FitWithReference:
    """Probit regression with one outlier, whose probability can round to 0."""

    def logdensity(slope: Array, signed_predictors: Array) -> Array:
        return jnp.sum(
            jnp.log(0.5 + 0.5 * jax.scipy.special.erf(slope * signed_predictors / 2**0.5))
        )

    x = rng.normal(size=400)
    signed_predictors = np.append(x * np.sign(3 * x + rng.normal(size=400)), -rng.uniform(1, 3.2))
    grid = np.linspace(0, 6, 3000)
    weights = special.softmax(special.log_ndtr(grid[:, None] * signed_predictors).sum(axis=1))
    result = rhmc.sample(key, logdensity, 0.0, args=(signed_predictors,), throw=False)
    return FitWithReference(
        result, weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)
    )


def fit_saturation(rng: np.random.Generator, key: Array) -> FitWithReference:
    def model(shapes: Array) -> None:
        numpyro.sample("p", dist.Beta(*shapes))

    shapes = 10 ** rng.uniform(-1.7, -0.3, 2)
    exact = stats.beta(*shapes)
    return FitWithReference(
        rhmc.sample_numpyro(key, model, shapes, throw=False), exact.mean(), exact.std()
    )


def fit_nan_gradient(rng: np.random.Generator, key: Array) -> FitWithReference:
    def logdensity(x: Array, thresholds: Array) -> Array:
        return jnp.sum(jnp.where(x > 100, jnp.sqrt(x - thresholds), 0) - x**2 / 2)

    result = rhmc.sample(key, logdensity, np.zeros(3), args=(rng.uniform(-3, 0.5, 3),), throw=False)
    return FitWithReference(result, 0, 1)


def fit_trapped_particle(rng: np.random.Generator, key: Array) -> FitWithReference:
    """One particle starts in a distant mode of negligible mass. Non-convergence is acceptable."""

    def logdensity(scale: Array, distance: Array) -> Array:
        z = jnp.log(scale) / 0.3
        narrow_mode = -0.5 * ((z - distance) / 1e-3) ** 2 - 6
        return jnp.logaddexp(-0.5 * z**2, narrow_mode) - jnp.log(scale)

    distance, exact = rng.uniform(5, 9), stats.lognorm(0.3)
    particles = np.exp(0.3 * np.append(rng.normal(size=511), distance))
    options: dict[str, Any] = {"constraints": dist.constraints.positive, "throw": False}
    result = rhmc.sample(key, logdensity, particles=particles, args=(distance,), **options)
    return FitWithReference(result, exact.mean(), exact.std())


def fit_missing_moments(rng: np.random.Generator, key: Array) -> FitWithReference:
    def model(scale: Array) -> None:
        numpyro.sample("tau", dist.HalfCauchy(scale))

    result = rhmc.sample_numpyro(key, model, 10 ** rng.uniform(-2, 2), throw=False)
    return FitWithReference(result, np.nan, np.nan)


def fit_masked_observations(rng: np.random.Generator, key: Array) -> FitWithReference:
    def model(y: Array, is_observed: Array) -> None:
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(mu), obs=y, obs_mask=is_observed)

    y, is_observed = rng.normal(size=6).astype(np.float32), rng.permutation(6) < 4
    mean = y[is_observed].mean()
    row_moments = np.where(is_observed, y, mean), np.where(is_observed, 0, 1.25**0.5)
    result = rhmc.sample_numpyro(key, model, y, is_observed, throw=False)
    return FitWithReference(
        result,
        np.r_[mean, row_moments[0], row_moments[0]],
        np.r_[0.5, row_moments[1], row_moments[1]],
    )


EDGE_CASES = [
    *(fit_edited_data, fit_large_integers, fit_timestamps, fit_underflow, fit_saturation),
    *(fit_nan_gradient, fit_trapped_particle, fit_missing_moments, fit_masked_observations),
]
