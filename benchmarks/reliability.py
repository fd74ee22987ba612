"""Measure the failure rate of `sample` over seeded default fits of targets with exact moments."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import digamma, polygamma

import rhmc_jax as rhmc
from benchmarks.edge_cases import EDGE_CASES, FitWithReference


class Problem(NamedTuple):
    logdensity: Callable[..., Array]
    args: tuple[Any, ...]
    mean: np.ndarray
    sd: np.ndarray
    # Determines the standard error of an sd; an underestimate makes the sd check stricter.
    kurtosis: Any = 3


def _gaussian_logdensity(x: Array, whitening: Array) -> Array:
    return -0.5 * jnp.sum((whitening @ x) ** 2)


def make_gaussian(rng: np.random.Generator, dim: int) -> Problem:
    """A rotated Gaussian with a condition number up to 1e6, or up to 100 if `dim` >= 100."""
    sds = np.geomspace(1, 10 ** rng.uniform(0, 3 if dim < 100 else 1), dim)
    factor = np.linalg.qr(rng.normal(size=(dim, dim)))[0] * sds / sds[-1]
    return Problem(
        _gaussian_logdensity,
        (np.linalg.inv(factor),),
        np.zeros(dim),
        np.linalg.norm(factor, axis=1),
    )


def _log_gamma_logdensity(x: Array, shape: Array) -> Array:
    return jnp.sum(shape * x - jnp.exp(x))


def make_log_gamma(rng: np.random.Generator, dim: int) -> Problem:
    shape = 10 ** rng.uniform(-0.2, 1.5, dim)
    return Problem(_log_gamma_logdensity, (shape,), digamma(shape), np.sqrt(polygamma(1, shape)))


def _student_logdensity(x: Array, degrees_of_freedom: Array) -> Array:
    return -(degrees_of_freedom + len(x)) / 2 * jnp.log1p(jnp.sum(x**2) / degrees_of_freedom)


def make_student(rng: np.random.Generator, dim: int) -> Problem:
    degrees_of_freedom = rng.uniform(7, 30)
    return Problem(
        _student_logdensity,
        (degrees_of_freedom,),
        np.zeros(dim),
        np.full(dim, (1 - 2 / degrees_of_freedom) ** -0.5),
    )


def _regression_logdensity(x: Array, design: Array, y: Array) -> Array:
    return -0.5 * jnp.sum(((y - design @ x[:-1]) * jnp.exp(-x[-1])) ** 2) - len(y) * x[-1]


def make_regression(rng: np.random.Generator, dim: int, observation_count: int = 100) -> Problem:
    """Collinear columns, flat priors, and an unknown noise sd between 0.01 and 1,000."""
    design = rng.normal(size=(observation_count, dim - 1)) + rng.uniform(0, 5) * rng.normal(
        size=(observation_count, 1)
    )
    y = design @ rng.normal(size=dim - 1) + 10 ** rng.uniform(-2, 3) * rng.normal(
        size=observation_count
    )
    coefficients, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, y)
    half_degrees_of_freedom = (observation_count - dim + 1) / 2
    variances = (
        residual_sum_of_squares
        / (2 * half_degrees_of_freedom - 2)
        * np.diag(np.linalg.inv(design.T @ design))
    )
    mean = np.append(
        coefficients, (np.log(residual_sum_of_squares / 2) - digamma(half_degrees_of_freedom)) / 2
    )
    return Problem(
        _regression_logdensity,
        (design, y),
        mean,
        np.sqrt(np.append(variances, polygamma(1, half_degrees_of_freedom) / 4)),
    )


def _curved_logdensity(x: Array, log_scale_slope: Array, curvature: Array) -> Array:
    residual = (x[1:] - curvature * (x[0] ** 2 - 1)) * jnp.exp(-log_scale_slope * x[0])
    return -0.5 * (x[0] ** 2 + jnp.sum(residual**2)) - jnp.sum(log_scale_slope) * x[0]


def make_curved(rng: np.random.Generator, dim: int) -> Problem:
    """Given the first coordinate, each other one has a funnel or a banana distribution."""
    is_funnel = rng.random(dim - 1) < 0.5
    log_scale_slope = is_funnel * rng.uniform(0, 1.2, dim - 1)
    curvature = ~is_funnel * rng.uniform(-3, 3, dim - 1)
    sd = np.append(1, np.sqrt(np.exp(2 * log_scale_slope**2) + 2 * curvature**2))
    fourth_moment = np.append(
        3, 3 * np.exp(8 * log_scale_slope**2) + 12 * curvature**2 + 60 * curvature**4
    )
    return Problem(
        _curved_logdensity, (log_scale_slope, curvature), np.zeros(dim), sd, fourth_moment / sd**4
    )


def _hierarchy_logdensity(x: Array, y: Array, noise_sd: Array) -> Array:
    effects, log_sd = x[:-1], x[-1]
    squares = jnp.sum((effects * jnp.exp(-log_sd)) ** 2 + ((y - effects) / noise_sd) ** 2)
    return -0.5 * (squares + log_sd**2) - len(y) * log_sd


def make_hierarchy(rng: np.random.Generator, dim: int) -> Problem:
    """Centred group effects with a log-normal scale; reference moments come from quadrature."""
    noise_sd = 10 ** rng.uniform(-0.7, 0.7) * rng.uniform(0.5, 2, dim - 1)
    y = np.hypot(np.exp(rng.normal()), noise_sd) * rng.normal(size=dim - 1)
    log_sd = np.linspace(-8, 8, 4001)[:, None]
    marginal_variance = np.exp(2 * log_sd) + noise_sd**2
    log_weight = -0.5 * (
        np.sum(y**2 / marginal_variance + np.log(marginal_variance), axis=1) + log_sd[:, 0] ** 2
    )
    weight = np.exp(log_weight - np.logaddexp.reduce(log_weight))
    data_weight = 1 - noise_sd**2 / marginal_variance
    means = np.hstack([data_weight * y, log_sd])
    variances = np.hstack([data_weight * noise_sd**2, 0 * log_sd])
    mean = weight @ means
    return Problem(
        _hierarchy_logdensity,
        (y, noise_sd),
        mean,
        np.sqrt(weight @ ((means - mean) ** 2 + variances)),
    )


# (problem factory, dimension, particle count). Each entry compiles once for all seeds.
SETTINGS = [
    (make_gaussian, 1, 64),
    (make_gaussian, 10, 32),
    (make_gaussian, 50, 512),
    (make_gaussian, 150, 128),
    (make_log_gamma, 10, 512),
    (make_student, 10, 512),
    (make_regression, 10, 512),
    (make_regression, 4, 2048),
    (make_curved, 4, 2048),
    (make_curved, 10, 512),
    (make_hierarchy, 10, 512),
    (make_hierarchy, 30, 256),
]


@functools.cache
def _rescale_logdensity(logdensity: Callable[..., Array]) -> Callable[..., Array]:
    """Return `logdensity` with each coordinate shifted and scaled."""
    return lambda x, shift, scale, *args: logdensity((x - shift) / scale, *args)


class Outcome(NamedTuple):
    is_unconverged: bool
    is_incorrect: bool
    has_missing_sd: bool  # Converged, but reports NaN for a moment that exists.
    # Per coordinate with an estimate: whether the nominal 95% interval contains the reference mean.
    is_covered: np.ndarray


_OUTCOME_HEADINGS = {
    "is_incorrect": "incorrect",
    "is_unconverged": "not converged",
    "has_missing_sd": "missing an sd",
}


def evaluate_fit(fit: FitWithReference) -> Outcome:
    """Compare a fit with its reference moments.

    A converged fit is incorrect if it reports a moment that does not exist, or if an error exceeds
    both 5 standard errors and its tolerance: 0.03 sd for a mean, 15% for an sd.
    """
    estimates, converged = fit.result.summary().columns, bool(fit.result.converged)
    mean, sd, mcse, ess = (np.float64(estimates[name]) for name in ("mean", "sd", "mcse", "ess"))
    mean_error, sd_error = np.abs(mean - fit.mean), np.abs(sd - fit.sd)
    with np.errstate(divide="ignore"):
        exceeds_tolerance = (mean_error > 0.03 * fit.sd) & (mean_error > 5 * mcse)
        sd_standard_error = fit.sd * np.sqrt((fit.kurtosis - 1) / ess) / 2
        exceeds_tolerance |= (sd_error > 0.15 * fit.sd) & (sd_error > 5 * sd_standard_error)
    exceeds_tolerance |= (np.isnan(fit.mean) & ~np.isnan(mean)) | (np.isnan(fit.sd) & ~np.isnan(sd))
    is_sd_missing = np.isnan(sd) & ~np.isnan(fit.sd)
    return Outcome(
        is_unconverged=not converged,
        is_incorrect=converged and bool(np.any(exceeds_tolerance)),
        has_missing_sd=converged and bool(np.any(is_sd_missing)),
        is_covered=(mean_error < 1.96 * mcse)[np.isfinite(mean_error) & (mcse > 0)],
    )


def fit_family(setting_index: int, seed: int) -> FitWithReference:
    """Fit a random problem with scales that span up to six decades and an offset initialization.

    Args:
        setting_index: Index into `SETTINGS`.
        seed: Seeds the problem, the initial positions and the sampler.
    """
    make_problem, dim, num_particles = SETTINGS[setting_index]
    rng = np.random.default_rng([setting_index, seed])
    problem = make_problem(rng, dim)  # type: ignore[operator]
    scale = 10 ** (rng.uniform(-3, 3, dim) * rng.choice([0, 0.3, 1]))
    shift = scale * rng.normal(size=dim) * rng.choice([0, 100])
    standardized_positions = rng.normal(size=(num_particles, dim)) * rng.choice([0.01, 1, 3])
    initial_positions = shift + scale * (
        standardized_positions + rng.normal(size=dim) * rng.choice([0, 1, 3])
    )
    args = tuple(np.float32(arg) for arg in (shift, scale, *problem.args))
    result = rhmc.sample(
        jax.random.key(seed),
        _rescale_logdensity(problem.logdensity),
        particles=initial_positions,
        args=args,
        keep="moments",
        throw=False,
    )
    return FitWithReference(
        result, args[0] + args[1] * problem.mean, scale * problem.sd, problem.kurtosis
    )


def fit_edge_case(index: int, seed: int) -> FitWithReference:
    """Fit `EDGE_CASES[index]`, with data and sampler seeded by `seed`."""
    rng = np.random.default_rng([len(SETTINGS) + index, seed])
    return EDGE_CASES[index](rng, jax.random.key(seed))


def run_case(
    label: str, fit_with_seed: Callable[[int], FitWithReference], seeds: range
) -> list[Outcome]:
    """Evaluate `fit_with_seed(seed)` for each seed, and print the outcomes under `label`."""
    outcomes = []
    for seed in seeds:
        fit = fit_with_seed(seed)
        outcomes.append(evaluate_fit(fit))
        if outcomes[-1].is_unconverged or outcomes[-1].is_incorrect:
            print(f"{label}, seed {seed}:", *fit.result.problems or ["INCORRECT"])
    print_outcomes(label, outcomes)
    return outcomes


def print_outcomes(label: str, outcomes: list[Outcome]) -> None:
    counts = (
        f"{sum(getattr(outcome, name) for outcome in outcomes)} {heading}"
        for name, heading in _OUTCOME_HEADINGS.items()
    )
    coverage_flags = [
        is_covered
        for outcome in outcomes
        if not outcome.is_unconverged
        for is_covered in outcome.is_covered
    ]
    coverage = f", {np.mean(coverage_flags):.1%} coverage" if coverage_flags else ""
    print(f"{label}: {len(outcomes)} fits, {', '.join(counts)}{coverage}", flush=True)


def _format_label(make_problem: Callable[..., Any], dim: int, particle_count: int) -> str:
    return f"{make_problem.__name__.removeprefix('make_')}, d = {dim}, {particle_count} particles"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reliability", description=__doc__)
    parser.add_argument(
        "--seeds", type=int, default=20, help="number of seeds per setting and edge case"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    families = {
        _format_label(make_problem, dim, particle_count): functools.partial(
            fit_family, setting_index
        )
        for setting_index, (make_problem, dim, particle_count) in enumerate(SETTINGS)
    }
    edge_cases = {
        edge_case.__name__.removeprefix("fit_"): functools.partial(fit_edge_case, index)
        for index, edge_case in enumerate(EDGE_CASES)
    }
    for group, cases in [("All families", families), ("All edge cases", edge_cases)]:
        outcomes = [outcome for label in cases for outcome in run_case(label, cases[label], seeds)]
        print_outcomes(group, outcomes)


if __name__ == "__main__":
    main()
