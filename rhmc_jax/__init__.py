"""Many-particle Randomized Hamiltonian Monte Carlo."""

from rhmc_jax import frames, integrators, langevin, optim, theory, times
from rhmc_jax.api.kernel import kernel
from rhmc_jax.api.minimize import minimize
from rhmc_jax.api.result import Result, SamplingError
from rhmc_jax.api.run import run
from rhmc_jax.api.sample import resume, sample
from rhmc_jax.backends.platform import default_num_particles
from rhmc_jax.interop.adapters import sample_numpyro, sample_pymc
from rhmc_jax.io.checkpoint import load, save
from rhmc_jax.sampling.state import State

__all__ = [
    "Result",
    "SamplingError",
    "State",
    "default_num_particles",
    "frames",
    "integrators",
    "kernel",
    "langevin",
    "load",
    "minimize",
    "optim",
    "resume",
    "run",
    "sample",
    "sample_numpyro",
    "sample_pymc",
    "save",
    "theory",
    "times",
]
