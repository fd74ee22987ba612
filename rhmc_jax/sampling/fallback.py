"""Check a run's arithmetic, and repeat the run with slower, safer arithmetic if it fails.

Float32 and the plain gradient serve most models. Inside a transformation the types and the program
are fixed, so a failed check makes the run unconverged instead.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from rhmc_jax.backends import float64
from rhmc_jax.backends.batching import map_particles
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.platform import jit
from rhmc_jax.core import narrowing
from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.density import Evaluation, Model
from rhmc_jax.core.tracing import TracedFunction
from rhmc_jax.core.trees import PyTree, Value
from rhmc_jax.core.validation import InvalidStartError
from rhmc_jax.diagnostics import numerics
from rhmc_jax.diagnostics.convergence import Findings
from rhmc_jax.diagnostics.numerics import Numerics
from rhmc_jax.kernels.synchronous import Probes
from rhmc_jax.sampling.initialization import check_starts

T = TypeVar("T")

_map_reference = jit(map_particles)


class Arithmetic(NamedTuple):
    """How one attempt computes."""

    float64: bool = False
    guard_gradient: bool = False  # see `Model.compute_gradient`
    discarded_gradients: int = 0  # for each particle, in earlier attempts


class _Restart(Exception):
    """Abandons an attempt. Its argument is the next one's `Arithmetic`."""


def run_with_fallback(attempt: Callable[[Arithmetic], T], arithmetic: Arithmetic) -> T:
    """`attempt(arithmetic)`, repeated for as long as its checks ask for safer arithmetic."""
    start_error = None
    while True:
        try:
            with jax.enable_x64() if arithmetic.float64 else contextlib.nullcontext():
                return attempt(arithmetic)
        except _Restart as restart:
            (arithmetic,) = restart.args
        # A start that is valid in float64 can underflow, overflow or round onto a boundary.
        except (InvalidStartError, OverflowError) as error:
            if arithmetic.float64 or not float64.can_switch_to_float64():
                raise
            arithmetic, start_error = arithmetic._replace(float64=True), error.with_traceback(None)
        except TypeError as error:
            if not arithmetic.float64:
                raise
            if start_error is not None:
                raise start_error from None
            raise TypeError(
                f"This run needs the precision of float64, but cannot switch to it: {error} Fix no "
                'type to float32, or call jax.config.update("jax_enable_x64", True) first.'
            ) from error


@dataclasses.dataclass
class NumericsChecker:
    """Compares one attempt with a reference evaluation, and restarts it where that is possible."""

    executor: Executor
    arithmetic: Arithmetic
    reference: TracedFunction | None = None  # None if there is nothing to compare
    has_float64: bool = True  # whether the reference is in float64, or else perturbed in float32
    _is_model_invalid: Value = np.False_
    _next_warmup_check: int = 0  # in gradients

    @classmethod
    def build(
        cls, executor: Executor, arithmetic: Arithmetic, model: Model, args: tuple[PyTree, ...]
    ) -> "NumericsChecker":
        layout = executor.density.layout
        if layout == layout.widen() and not arithmetic.float64:
            return cls(executor, arithmetic)
        reference = float64.trace_reference(model, layout, args)
        if arithmetic.float64:
            if reference is None:
                raise TypeError("The log density fixes float32 or calls foreign code.")
            return cls(executor, arithmetic)
        if not (has_float64 := reference is not None):
            reference = narrowing.trace_perturbed(model, layout, args)
        if not executor.is_traced:
            with jax.enable_x64(has_float64 or is_x64_enabled()):
                reference = executor.sharding.transfer(reference)
        return cls(executor, arithmetic, reference, has_float64)

    def restart_if(self, gradients: Value, float64: Value = False, guard: Value = False) -> None:
        """Restart if that gains `float64` or the `guard`. The attempt has spent `gradients`."""
        if self.executor.is_traced:
            return
        current, can_switch = self.arithmetic, self.has_float64 and self.reference is not None
        requested = current._replace(
            float64=current.float64 or (can_switch and bool(float64)),
            guard_gradient=current.guard_gradient or bool(guard),
        )
        if requested != current:
            discarded = current.discarded_gradients + int(gradients)
            raise _Restart(requested._replace(discarded_gradients=discarded))

    def check_starts(self, particles: Evaluation) -> None:
        self._is_model_invalid = check_starts(self.executor, particles)
        # Warm-up replaces starts with a non-finite gradient, which could erase a whole mode.
        self.restart_if(1, guard=self.executor.call(numerics.has_nonfinite_gradient, particles))

    def check_warmup(self, particles: Evaluation, gradients: Value) -> None:
        """Restart early if rounding noise would waste the rest of warm-up."""
        if self.has_float64 and gradients >= self._next_warmup_check:
            self._next_warmup_check = 4 * int(gradients)
            evidence = ([particles.position], particles.logdensity)
            is_noisy = self._compare(numerics.is_density_noisy, *evidence)
            self.restart_if(gradients, float64=is_noisy)

    def check_sampling(
        self, particles: Evaluation, probes: Probes, blocked_rate: Array
    ) -> Numerics:
        """Check the last `particles`, and the `probes` that sampling collected."""
        reported, at_probes = self.executor.postprocess(particles.position), probes.logdensity
        evidence = (particles, reported, at_probes, blocked_rate)
        return Numerics(
            self._compare(numerics.is_imprecise, [particles.position, probes.position], *evidence),
            self.executor.call(
                numerics.is_truncated, particles.logdensity, at_probes, blocked_rate
            ),
            self._is_model_invalid,
            np.bool_(not self.has_float64),
        )

    def check_findings(
        self, findings: Findings, converged: Value, position: Array, gradients: Value
    ) -> None:
        """Restart if safer arithmetic could repair the `findings` of a finished attempt."""
        # In float32 a very long ridge looks flat, and cancellation looks like a wrong gradient.
        looks_flat = findings.widened.any() & ~converged
        is_coarse = self.executor.call(numerics.is_position_coarse, position)
        needs_float64 = findings.numerics.imprecise | findings.faults.incurable | is_coarse
        self.restart_if(gradients, needs_float64 | looks_flat, findings.numerics.nonfinite_gradient)

    def _compare(
        self, predicate: Callable[..., Array], positions: list[Array], *evidence: PyTree
    ) -> Value:
        """`predicate` of the reference's outputs at each of `positions`, and of `evidence`."""
        if self.reference is None:
            return np.False_

        # JAX keeps `compare` alive, so under a transformation it must not refer to the tracers.
        call: Any = operator.call if self.executor.is_traced else self.executor.call

        def compare(reference: TracedFunction, positions: list[Array], evidence: PyTree) -> Array:
            outputs = (_map_reference(reference, each) for each in positions)
            return call(predicate, *outputs, *evidence)

        args = (self.reference, positions, evidence)
        return float64.call_in_float64(compare, *args) if self.has_float64 else compare(*args)
