"""`python -m rhmc_jax`: sample a logistic regression on simulated data, and print the summary."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rhmc_jax as rhmc


def logdensity(position: dict[str, Array], features: Array, labels: Array) -> Array:
    logits = position["intercept"] + features @ position["weights"]
    prior = -0.5 * (position["intercept"] ** 2 + jnp.sum(position["weights"] ** 2)) / 2.5**2
    return prior + jnp.sum(labels * logits - jax.nn.softplus(logits))


def main() -> None:
    intercept, weights = 0.5, np.array([1.0, -2.0, 0.0, 0.5])
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, len(weights)))
    labels = rng.logistic(size=1000) < intercept + features @ weights
    print(f"Logistic regression on 1,000 points, simulated with {intercept=}, weights={weights}")
    start = time.perf_counter()
    init = {"intercept": 0.0, "weights": np.zeros(len(weights))}
    print(rhmc.sample(jax.random.key(0), logdensity, init, args=(features, labels)))
    print(f"{time.perf_counter() - start:.1f} s on the {jax.default_backend()}, with compilation")


if __name__ == "__main__":
    main()
