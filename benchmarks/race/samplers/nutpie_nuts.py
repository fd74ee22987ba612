"""nutpie's NUTS, calling the jitted JAX gradient as its own JAX backend does."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from benchmarks.race.samplers import Chunk, Sampler, compute_chunk_length
from benchmarks.race.samplers.loop import bind_logdensity
from benchmarks.targets import Target


class _DrawCollector:
    """A nutpie model that collects the draws as the sampler's threads produce them."""

    def __init__(self, gradient: Any, initial_positions: np.ndarray) -> None:
        self.gradient, self.call_count = gradient, 0
        self.draws: list[list[np.ndarray]] = [[] for _ in initial_positions]
        self._draws_by_chain = collections.defaultdict[object, list](iter(self.draws).__next__)
        position_iterator = itertools.cycle(initial_positions.astype(float))
        self.model = from_pyfunc(
            initial_positions.shape[1],
            lambda: self._evaluate_logdensity,
            # nutpie passes chain index 0 for every chain, so a unique object identifies each.
            lambda *_: functools.partial(self._collect_draw, object()),
            expanded_dtypes=[np.dtype(float)],
            expanded_shapes=[(1,)],
            expanded_names=["first"],
            make_initial_point_fn=lambda _: next(position_iterator),
        )

    def _evaluate_logdensity(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        self.call_count += 1
        packed = np.asarray(self.gradient(x.astype(np.float32)), float)
        return packed[0], packed[1:]

    def _collect_draw(self, chain: object, x: np.ndarray) -> dict[str, np.ndarray]:
        self._draws_by_chain[chain].append(x.astype(np.float32))
        return {"first": x[:1].copy()}

    def take_draws(self, draw_count: int, sampler: Any) -> np.ndarray:
        while min(map(len, self.draws)) < draw_count:
            with contextlib.suppress(TimeoutError):
                sampler.wait(timeout=0.005)  # Re-raises an error from nutpie's threads.
                raise RuntimeError("nutpie finished before producing the requested draws")
        draws = np.array([chain[:draw_count] for chain in self.draws])
        for chain in self.draws:
            del chain[:draw_count]
        return draws


class _NutpieSampler(Sampler):
    chain_count = 1  # More chains contend for the GIL, which slows each gradient.

    def __init__(self, target: Target, adaptation: str, tune: int) -> None:
        value_and_grad = jax.value_and_grad(bind_logdensity(target))
        # One output array transfers to the host faster than two.
        self._gradient = jax.jit(lambda x: jax.numpy.hstack(value_and_grad(x)))
        self._options: dict[str, Any] = {"adaptation": adaptation, "tune": tune}

    def generate_chunks(
        self, key: Any, initial_positions: np.ndarray
    ) -> Generator[Chunk, None, None]:
        self._gradient(initial_positions[0])  # Compile once, before the threads start.
        collector = _DrawCollector(self._gradient, initial_positions)
        chain_count = len(initial_positions)
        sampler = nutpie.sample(
            collector.model,
            draws=10**6,
            chains=chain_count,
            cores=chain_count,  # One thread per chain, because no chain terminates.
            seed=int(np.asarray(jax.random.key_data(key))[-1]),
            progress_bar=False,
            blocking=False,
            return_raw_trace=True,
            **self._options,
        )
        try:
            collector.take_draws(self._options["tune"], sampler)
            draw_count, previous_call_count = 0, collector.call_count
            while True:
                draws = collector.take_draws(compute_chunk_length(draw_count), sampler)
                sampler.pause()  # It must not sample while the timer is stopped.
                call_count, draw_count = collector.call_count, draw_count + draws.shape[1]
                yield Chunk(draws, draws.shape[1], (call_count - previous_call_count) / chain_count)
                previous_call_count = call_count
                sampler.resume()
        finally:
            sampler.cancel()


def build_diagonal(target: Target) -> Sampler:
    return _NutpieSampler(target, "diag", tune=400)


def build_low_rank(target: Target) -> Sampler:
    return _NutpieSampler(target, "low_rank", tune=800)
