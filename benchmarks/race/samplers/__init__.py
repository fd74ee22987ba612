"""The compared samplers. Each is imported only in its worker, where import time is measured."""

import importlib
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.targets import Target

NUTS_CPU_CHAIN_COUNT = 4
# Called after each iteration with its gradients per particle and the positions. Returning True
# stops the run.
IterationCallback = Callable[[float, Any], bool]


class Chunk(NamedTuple):
    draws: Any  # Chains × draws × dim, as returned by `wait_for_draws`.
    length: int  # Number of valid draws per chain; the rest is padding.
    gradients: float  # Per chain, for these draws.


class Sampler:
    chain_count: int  # The default for this sampler on the current device.

    def generate_chunks(
        self, key: Any, initial_positions: np.ndarray
    ) -> Generator[Chunk, None, None]:
        """Run warm-up from `initial_positions` (chains × dim), then yield draws indefinitely."""
        raise NotImplementedError

    def run_with_callback(
        self, key: Any, initial_positions: np.ndarray, should_stop: IterationCallback
    ) -> None:
        """Call `should_stop` after each iteration, warm-up included, until it returns True."""
        raise NotImplementedError


class SamplerSpec(NamedTuple):
    package: str
    module: str
    factory: str
    supports_cold_start: bool = False  # True for samplers that adapt as an ensemble.
    cpu_only: bool = False
    jax_config: Mapping[str, Any] = {}

    def build_sampler(self, target: Target) -> Sampler:
        return getattr(importlib.import_module(f"{__name__}.{self.module}"), self.factory)(target)


_MULTI_DEVICE_CONFIG = {"jax_num_cpu_devices": NUTS_CPU_CHAIN_COUNT}
_SYNCHRONOUS_DISPATCH_CONFIG = {"jax_cpu_enable_async_dispatch": False}
# rhmc is first, because its results decide whether a baseline's remaining seeds are skipped.
SAMPLER_SPECS = {
    "rhmc": SamplerSpec("rhmc_jax", "rhmc_sampler", "RhmcSampler", supports_cold_start=True),
    "rhmc_jit": SamplerSpec("rhmc_jax", "rhmc_sampler", "JittedRhmcSampler"),
    "laps": SamplerSpec("blackjax", "laps", "build_laps", supports_cold_start=True),
    "chees": SamplerSpec("blackjax", "ensembles", "build_chees", supports_cold_start=True),
    "meads": SamplerSpec("blackjax", "ensembles", "build_meads", supports_cold_start=True),
    "numpyro_dense": SamplerSpec(
        "numpyro", "numpyro_nuts", "build_dense", jax_config=_MULTI_DEVICE_CONFIG
    ),
    "numpyro_diag": SamplerSpec(
        "numpyro", "numpyro_nuts", "build_diagonal", jax_config=_MULTI_DEVICE_CONFIG
    ),
    "blackjax_lowrank": SamplerSpec(
        "blackjax", "blackjax_nuts", "build_low_rank", jax_config=_MULTI_DEVICE_CONFIG
    ),
    "blackjax_diag": SamplerSpec(
        "blackjax", "blackjax_nuts", "build_diagonal", jax_config=_MULTI_DEVICE_CONFIG
    ),
    "nutpie_lowrank": SamplerSpec(
        "nutpie",
        "nutpie_nuts",
        "build_low_rank",
        cpu_only=True,
        jax_config=_SYNCHRONOUS_DISPATCH_CONFIG,
    ),
    "nutpie_diag": SamplerSpec(
        "nutpie",
        "nutpie_nuts",
        "build_diagonal",
        cpu_only=True,
        jax_config=_SYNCHRONOUS_DISPATCH_CONFIG,
    ),
}


def parse_sampler_name(sampler: str) -> tuple[SamplerSpec, int | None]:
    """Parse `sampler`, NAME or NAME:CHAINS, into its spec and optional chain count."""
    name, separator, chain_count = sampler.partition(":")
    if name not in SAMPLER_SPECS:
        raise ValueError(f"unknown sampler {name!r}; choose from {', '.join(SAMPLER_SPECS)}")
    if separator and not (chain_count.isdigit() and int(chain_count) > 0):
        raise ValueError(f"the chain count in {sampler!r} must be a positive integer")
    return SAMPLER_SPECS[name], int(chain_count) if separator else None


def wait_for_draws(draws: Any) -> Any:
    """Block until `draws` is ready. Accelerator arrays stay on the device to avoid a transfer."""
    return np.asarray(draws) if is_cpu_backend() else jax.block_until_ready(draws)


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def compute_chunk_length(draw_count: int) -> int:
    """Return 10% of `draw_count`, at least 8, to limit both call overhead and timing error."""
    return max(8, draw_count // 10)
