"""Log densities, summed over their elements, up to additive constants."""

from typing import Any

import jax
import jax.numpy as jnp


def normal_logpdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> jax.Array:
    """Normal log density for a constant `scale`; the term −log(scale) is omitted."""
    return -0.5 * jnp.sum(jnp.square((x - loc) / scale))


def normal_log_scale_logpdf(x: Any, loc: Any, log_scale: jax.Array) -> jax.Array:
    """Normal log density for a sampled scale, given as `log_scale`."""
    return -jnp.sum(0.5 * jnp.square((x - loc) * jnp.exp(-log_scale)) + log_scale)


def student_logpdf(x: Any, df: float, loc: float, scale: float) -> jax.Array:
    return -0.5 * (df + 1) * jnp.sum(jnp.log1p(jnp.square((x - loc) / scale) / df))


def bernoulli_logpmf(y: Any, logits: jax.Array) -> jax.Array:
    """Elementwise log probabilities. They are not summed, so that the caller can mask them."""
    return y * logits - jax.nn.softplus(logits)


# The priors below are densities of a log- or logit-transformed parameter, Jacobian included.


def log_half_normal_logpdf(log_x: jax.Array, scale: float) -> jax.Array:
    return normal_logpdf(jnp.exp(log_x), 0.0, scale) + jnp.sum(log_x)


def log_half_student_logpdf(log_x: jax.Array, df: float, scale: float) -> jax.Array:
    return student_logpdf(jnp.exp(log_x), df, 0.0, scale) + jnp.sum(log_x)


def log_gamma_logpdf(log_x: jax.Array, shape: float, rate: float) -> jax.Array:
    return jnp.sum(shape * log_x - rate * jnp.exp(log_x))


def logit_beta_logpdf(logit: jax.Array, a: float, b: float) -> jax.Array:
    return a * jax.nn.log_sigmoid(logit) + b * jax.nn.log_sigmoid(-logit)
