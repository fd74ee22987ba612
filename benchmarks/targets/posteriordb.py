"""Posteriors of posteriordb (Magnusson and others, 2024).

Its 10,000 reference draws have a Monte Carlo error of 0.01 sd in each moment, so the maximum over
many moments is close to the speed trial's tolerance of 0.03. They supply the reference moments only
where exact moments are unavailable.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.targets import exact
from benchmarks.targets.data import read_posteriordb_data, read_posteriordb_draws
from benchmarks.targets.densities import (
    log_half_normal_logpdf,
    log_half_student_logpdf,
    logit_beta_logpdf,
    normal_log_scale_logpdf,
    normal_logpdf,
    student_logpdf,
)
from benchmarks.targets.target import ReferenceMoments, Target, compute_mixture_moments, make_target

Array = jax.Array


def _compute_sample_moments(*columns: np.ndarray) -> ReferenceMoments:
    draws = np.column_stack(columns)
    return compute_mixture_moments(np.ones(len(draws)), draws)


def _logit(p: np.ndarray) -> np.ndarray:
    return np.log(p / (1 - p))


def _regression_loglikelihood(x: Array, design: Array, y: Array) -> Array:
    """Log likelihood of `x`, which is the coefficients followed by the log noise scale."""
    return normal_log_scale_logpdf(y, design @ x[:-1], x[-1])


def _schools_log_hyperprior(x: Array) -> Array:
    return normal_logpdf(x[-2], 0.0, 5.0) + log_half_student_logpdf(x[-1], 1, 5.0)


def eight_schools_logdensity(x: Array, y: Array, sigma: Array) -> Array:
    """x is eight standardized effects, their mean and their log scale."""
    effects = x[-2] + jnp.exp(x[-1]) * x[:-2]
    return _schools_log_hyperprior(x) + normal_logpdf(x[:-2]) + normal_logpdf(y, effects, sigma)


def build_eight_schools(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "eight_schools")
    args = (table["y"], table["sigma"])
    reference = exact.compute_schools_moments(*args, centred=False)
    return make_target("eight_schools", eight_schools_logdensity, args, reference)


def centred_schools_logdensity(x: Array, y: Array, sigma: Array) -> Array:
    prior = _schools_log_hyperprior(x) + normal_log_scale_logpdf(x[:-2], x[-2], x[-1])
    return prior + normal_logpdf(y, x[:-2], sigma)


def build_centred_schools(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "eight_schools")
    args = (table["y"], table["sigma"])
    reference = exact.compute_schools_moments(*args, centred=True)
    return make_target("centred_schools", centred_schools_logdensity, args, reference)


def diamonds_logdensity(x: Array, design: Array, y: Array) -> Array:
    prior = (
        normal_logpdf(x[:-2])
        + student_logpdf(x[-2], 3, 8.0, 10.0)
        + log_half_student_logpdf(x[-1], 3, 10.0)
    )
    return prior + _regression_loglikelihood(x, design, y)


def build_diamonds(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "diamonds")
    features = table["X"][:, 1:]
    design = np.column_stack([features - features.mean(0), np.ones(len(features))])
    # The intercept's posterior sd is 0.002, so a normal with the same curvature can replace its t
    # prior.
    loc, scale = np.array([(0.0, 1.0)] * features.shape[1] + [(8.0, np.sqrt(75))]).T
    reference = exact.compute_regression_moments(
        design, table["Y"], loc, scale, lambda s: (300 + s**2) ** -2
    )
    return make_target("diamonds", diamonds_logdensity, (design, table["Y"]), reference)


def earnings_logdensity(x: Array, design: Array, y: Array) -> Array:
    return x[-1] + _regression_loglikelihood(x, design, y)


def build_earnings(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "earnings")
    height, male = table["height"], table["male"]
    design = np.column_stack([np.ones_like(height), height, male, height * male])
    args = (design, np.log(table["earn"]))
    return make_target(
        "earnings", earnings_logdensity, args, exact.compute_regression_moments(*args)
    )


def kilpisjarvi_logdensity(x: Array, year: Array, y: Array, loc: Array, scale: Array) -> Array:
    return (
        normal_logpdf(x[:2], loc, scale)
        + x[2]
        + normal_log_scale_logpdf(y, x[0] + x[1] * year, x[2])
    )


def build_kilpisjarvi(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "kilpisjarvi_mod")
    year, y = table["x"], table["y"]
    prior = np.array([[table["pmualpha"], table["pmubeta"]], [table["psalpha"], table["psbeta"]]])
    reference = exact.compute_regression_moments(
        np.column_stack([np.ones_like(year), year]), y, *prior
    )
    args = (year, y, *prior)
    return make_target("kilpisjarvi", kilpisjarvi_logdensity, args, reference)


def sblrc_logdensity(x: Array, design: Array, y: Array) -> Array:
    return (
        normal_logpdf(x[:-1], 0.0, 10.0)
        + log_half_normal_logpdf(x[-1], 10.0)
        + _regression_loglikelihood(x, design, y)
    )


def build_sblrc(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "sblrc")
    reference = exact.compute_regression_moments(
        table["X"], table["y"], 0.0, 10.0, lambda s: np.exp(-(s**2) / 200)
    )
    return make_target("sblrc", sblrc_logdensity, (table["X"], table["y"]), reference)


def ark_logdensity(x: Array, design: Array, y: Array) -> Array:
    prior = normal_logpdf(x[:-1], 0.0, 10.0) + log_half_student_logpdf(x[-1], 1, 2.5)
    return prior + _regression_loglikelihood(x, design, y)


def build_ark(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "arK")
    y, order = table["y"], int(table["K"])
    lags = [y[order - lag : -lag] for lag in range(1, order + 1)]
    args = (np.column_stack([np.ones(len(y) - order), *lags]), y[order:])
    reference = exact.compute_regression_moments(*args, 0.0, 10.0, lambda s: 1 / (2.5**2 + s**2))
    return make_target("arK", ark_logdensity, args, reference)


def garch_logdensity(x: Array, y: Array, initial_scale: Array) -> Array:
    """x is μ, log α₀, logit α₁ and logit (β₁ / (1 − α₁))."""
    squares = jnp.square(y - x[0])
    beta1 = jax.nn.sigmoid(-x[2]) * jax.nn.sigmoid(x[3])
    shocks = jnp.exp(x[1]) + jax.nn.sigmoid(x[2]) * squares
    _, variances = jax.lax.scan(lambda v, shock: (shock + beta1 * v, v), initial_scale**2, shocks)
    log_jacobian = x[1] + logit_beta_logpdf(x[2], 1, 2) + logit_beta_logpdf(x[3], 1, 1)
    return log_jacobian - 0.5 * jnp.sum(squares / variances + jnp.log(variances))


def build_garch(data_directory: Path | None) -> Target:
    table = read_posteriordb_data(data_directory, "garch")
    mean, alpha0, alpha1, beta1 = read_posteriordb_draws(data_directory, "garch-garch11").T
    reference = _compute_sample_moments(
        mean, np.log(alpha0), _logit(alpha1), _logit(beta1 / (1 - alpha1))
    )
    return make_target("garch", garch_logdensity, (table["y"], table["sigma1"]), reference)


def gauss_mix_logdensity(x: Array, y: Array) -> Array:
    """x is μ₁, log (μ₂ − μ₁), two log scales and the first component's logit weight."""
    means, log_scales = jnp.stack([x[0], x[0] + jnp.exp(x[1])]), x[2:4]
    log_coefficients = jax.nn.log_sigmoid(jnp.stack([x[4], -x[4]])) - log_scales
    first, second = (
        log_coefficients[k] - 0.5 * jnp.square((y - means[k]) * jnp.exp(-log_scales[k]))
        for k in (0, 1)
    )
    prior = normal_logpdf(means, 0.0, 2.0) + x[1] + log_half_normal_logpdf(log_scales, 2.0)
    return prior + logit_beta_logpdf(x[4], 5, 5) + jnp.logaddexp(first, second).sum()


def build_gauss_mix(data_directory: Path | None) -> Target:
    y = read_posteriordb_data(data_directory, "low_dim_gauss_mix")["y"]
    draws = read_posteriordb_draws(data_directory, "low_dim_gauss_mix-low_dim_gauss_mix")
    means, scales, weight = np.split(draws, [2, 4], axis=1)
    reference = _compute_sample_moments(
        means[:, 0], np.log(np.diff(means)), np.log(scales), _logit(weight)
    )
    return make_target("gauss_mix", gauss_mix_logdensity, (y,), reference)
