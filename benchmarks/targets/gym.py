"""Models of the Inference Gym (Sountsov, Radul and contributors, 2020), with its moments.

The gym publishes moments of constrained values only, so sparse_german and volatility are
evaluated on those.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.targets.data import find_data_file, read_gym_arrays
from benchmarks.targets.densities import (
    bernoulli_logpmf,
    log_gamma_logpdf,
    log_half_student_logpdf,
    logit_beta_logpdf,
    normal_log_scale_logpdf,
    normal_logpdf,
    student_logpdf,
)
from benchmarks.targets.target import ReferenceMoments, Target, make_target


def _read_reference_moments(model: str, *variable_names: str) -> ReferenceMoments:
    arrays = read_gym_arrays(f"targets/ground_truth/{model}")
    prefixes = [f"IDENTITY_{variable_name}" for variable_name in variable_names] or ["IDENTITY"]
    return ReferenceMoments(
        mean=np.hstack([arrays[f"{prefix}_MEAN"] for prefix in prefixes]),
        sd=np.hstack([arrays[f"{prefix}_STANDARD_DEVIATION"] for prefix in prefixes]),
    )


def _read_german_credit(data_directory: Path | None) -> tuple[np.ndarray, np.ndarray]:
    table = np.loadtxt(find_data_file(data_directory, "german_credit/german.data-numeric"))
    features = table[:, :-1]
    standardized = (features - features.mean(0)) / features.std(0)
    return np.column_stack([standardized, np.ones(len(table))]), table[:, -1] - 1


def german_logdensity(w: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    return normal_logpdf(w) + bernoulli_logpmf(labels, features @ w).sum()


def build_german(data_directory: Path | None) -> Target:
    reference = _read_reference_moments("german_credit_numeric_logistic_regression")
    return make_target("german", german_logdensity, _read_german_credit(data_directory), reference)


def sparse_german_logdensity(x: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    """x is the log global scale, 25 log local scales and 25 unscaled weights."""
    log_scales, unscaled = x[:26], x[26:]
    weights = unscaled * jnp.exp(log_scales[0] + log_scales[1:])
    prior = log_gamma_logpdf(log_scales, 0.5, 0.5) + normal_logpdf(unscaled)
    return prior + bernoulli_logpmf(labels, features @ weights).sum()


def _constrain_sparse_german(x: Any) -> Any:
    xp = x.__array_namespace__()
    return xp.concat([xp.exp(x[..., :26]), x[..., 26:]], axis=-1)


def build_sparse_german(data_directory: Path | None) -> Target:
    variable_names = ("GLOBAL_SCALE", "LOCAL_SCALES", "UNSCALED_WEIGHTS")
    reference = _read_reference_moments(
        "german_credit_numeric_sparse_logistic_regression", *variable_names
    )
    args = _read_german_credit(data_directory)
    return make_target(
        "sparse_german", sparse_german_logdensity, args, reference, _constrain_sparse_german
    )


def irt_logdensity(x: jax.Array, correct: jax.Array, answered: jax.Array) -> jax.Array:
    """x is the mean ability, 400 centred abilities and 100 difficulties."""
    ability, difficulty = jnp.split(x[1:], [len(correct)])
    logits = (x[0] + ability)[:, None] - difficulty
    prior = normal_logpdf(x[0], 0.75) + normal_logpdf(x[1:])
    return prior + jnp.sum(answered * bernoulli_logpmf(correct, logits))


def build_irt() -> Target:
    """Build the item-response model. With 75% of answers present, masking is faster than gather."""
    arrays = read_gym_arrays("internal/datasets/synthetic_item_response_theory")
    pairs = arrays["STUDENT_IDS"], arrays["QUESTION_IDS"]
    correct, answered = np.zeros((2, 400, 100))
    correct[pairs], answered[pairs] = arrays["CORRECT"], 1
    variable_names = ("MEAN_STUDENT_ABILITY", "CENTERED_STUDENT_ABILITY", "QUESTION_DIFFICULTY")
    reference = _read_reference_moments("synthetic_item_response_theory", *variable_names)
    return make_target("irt", irt_logdensity, (correct, answered), reference)


def _constrain_volatility(x: Any) -> Any:
    """Map (logit persistence, mean, log shock scale, standard shocks) to constrained values."""
    xp = x.__array_namespace__()
    half_logit, mean, scale, shocks = x[..., :1] / 2, x[..., 1:2], xp.exp(x[..., 2:3]), x[..., 3:]
    persistence, day_count = xp.tanh(half_logit), shocks.shape[-1]
    # The first day has the stationary variance: 1/√(1 − tanh²) is cosh.
    shocks = xp.concat([shocks[..., :1] * xp.cosh(half_logit), shocks[..., 1:]], axis=-1)
    # The AR(1) recursion as a convolution, padded to a multiple of 1024 for a fast FFT.
    fft_length = -(-2 * day_count // 1024) * 1024
    decay = persistence ** xp.arange(day_count)
    path = xp.fft.irfft(
        xp.fft.rfft(shocks, n=fft_length) * xp.fft.rfft(decay, n=fft_length), n=fft_length
    )
    return xp.concat([persistence, mean, scale, mean + scale * path[..., :day_count]], axis=-1)


def volatility_logdensity(x: jax.Array, returns: jax.Array) -> jax.Array:
    log_variance = _constrain_volatility(jnp.asarray(x))[3:]
    prior = (
        logit_beta_logpdf(x[0], 20, 1.5)
        + student_logpdf(x[1], 1, 0, 5)
        + log_half_student_logpdf(x[2], 1, 2)
    )
    return prior + normal_logpdf(x[3:]) + normal_log_scale_logpdf(returns, 0.0, log_variance / 2)


def build_volatility() -> Target:
    prices = read_gym_arrays("internal/datasets/sp500_closing_prices")["CLOSING_PRICES"]
    returns = np.diff(np.log(prices))
    variable_names = ("PERSISTENCE_OF_VOLATILITY", "MEAN_LOG_VOLATILITY", "WHITE_NOISE_SHOCK_SCALE")
    reference = _read_reference_moments(
        "stochastic_volatility_log_sp500", *variable_names, "LOG_VOLATILITY"
    )
    args = (returns - returns.mean(),)
    return make_target("volatility", volatility_logdensity, args, reference, _constrain_volatility)
