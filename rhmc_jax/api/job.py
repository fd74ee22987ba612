"""One attempt of `sample` or `resume`: connect the executor, the loops and `io`, and run them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation import burn_in
from rhmc_jax.adaptation.history import History
from rhmc_jax.adaptation.stage import WarmupState
from rhmc_jax.api.arguments import Keep, build_writer, forbid_derivatives
from rhmc_jax.api.result import Result
from rhmc_jax.backends.cpu.executor import choose_executor
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.conversion import convert_args
from rhmc_jax.core.density import Density, Evaluation, Model
from rhmc_jax.core.trees import Layout, PyTree, Value, pack
from rhmc_jax.frames.base import Point
from rhmc_jax.io.buffers import DrawWriter
from rhmc_jax.io.progress import ProgressMonitor, open_monitor
from rhmc_jax.kernels.synchronous import EnsembleState
from rhmc_jax.kernels.transition import METROPOLIS
from rhmc_jax.sampling.fallback import Arithmetic, NumericsChecker
from rhmc_jax.sampling.loop import run_sampling
from rhmc_jax.sampling.segments import MAX_RETRIES, SamplingOptions
from rhmc_jax.sampling.state import State, StateMetadata
from rhmc_jax.sampling.warmup import run_warmup


class JobSpec(NamedTuple):
    """The validated arguments that every attempt shares."""

    model: Model
    args: tuple[PyTree, ...]
    sharding: ParticleSharding
    options: SamplingOptions
    keep: Keep
    progress: bool | None


class WarmupOutput(NamedTuple):
    state: State
    gradient_count: Value
    history: Value  # the columns of a `History`


@dataclasses.dataclass(frozen=True)
class Job:
    executor: Executor
    options: SamplingOptions
    writer: DrawWriter | None
    monitor: ProgressMonitor
    checker: NumericsChecker

    def evaluate_starts(self, positions: Array) -> Evaluation:
        particles = self.executor.evaluate(positions)
        particles = forbid_derivatives(particles) if self.executor.is_traced else particles
        self.checker.check_starts(particles)
        return particles

    def warm_up(
        self,
        particles: Evaluation,
        stream: tuple[Array, Value],
        metadata: StateMetadata,
        num_warmup: int | None,
        nonlinear: bool,
    ) -> WarmupOutput:
        """Adapt from `particles`, continuing the random `stream` of key data and iteration."""
        executor, monitor, layout = self.executor, self.monitor, self.executor.density.layout

        def on_round(state: WarmupState) -> None:
            schedule = state.schedule
            monitor.show_progress("warm-up", schedule.iteration_count, num_warmup)
            if not executor.is_traced and burn_in.has_stopped_climbing(schedule):
                self.checker.check_warmup(
                    state.ensemble.point.untransformed, schedule.gradient_count
                )

        ensemble = EnsembleState(Point(particles, particles), *stream)
        frame = burn_in.allocate_nonlinear_frame(particles) if nonlinear else None
        args = (
            burn_in.init_warmup,
            layout,
            ensemble,
            executor.sharding.transfer(frame),
            num_warmup,
        )
        # A variable for the initial state would keep it in memory throughout.
        warmup = run_warmup(
            executor, executor.call(*args), on_round, lambda: monitor.is_interrupted
        )
        schedule = warmup.schedule
        self.checker.restart_if(schedule.gradient_count, float64=schedule.should_abort)
        state = State(
            layout,
            metadata,
            warmup.ensemble,
            warmup.frame,
            warmup.parameters._replace(force_accept_threshold=np.asarray(METROPOLIS, layout.dtype)),
            warmup.window.autocorrelation_time,
            schedule.is_converged & ~schedule.should_abort,
            schedule.has_unbounded_scale,
        )
        return WarmupOutput(state, schedule.gradient_count, warmup.history)

    def sample(self, warmup: WarmupOutput, allows_retries: Value) -> Result:
        """Sample from the state that `warmup` left, and assemble the result."""
        max_retries = allows_retries * np.int32(MAX_RETRIES)
        callbacks = (self.writer, self.monitor, self.checker)
        output = run_sampling(self.executor, warmup.state, self.options, max_retries, *callbacks)
        state, buffers, estimates, findings, converged, gradients, discarded = output
        spent = warmup.gradient_count + discarded
        position = state.ensemble.point.untransformed.position
        if not self.monitor.is_interrupted:
            self.checker.check_findings(findings, converged, position, spent + gradients)
        spent += np.int32(self.checker.arithmetic.discarded_gradients)

        layout = self.executor.density.reported_layout
        # An ESS would overflow a half-precision leaf.
        wide = dataclasses.replace(layout, dtypes=(layout.dtype,) * len(layout.dtypes))
        rows = map(Layout.unflatten, (layout, layout, wide, wide, wide), estimates)
        members: Any = pack((*rows, converged, spent, gradients, state, findings))
        members = (jax.device_put(members) if self.executor.uses_host_memory else members).tree
        draws, stats = self.writer.move_to_device(buffers) if self.writer else (None, None)
        members += (stats, History(*warmup.history.T), layout)
        return Result(draws and draws.tree, *members)


@contextlib.contextmanager
def open_job(
    spec: JobSpec, arithmetic: Arithmetic, layout: Layout, num_particles: int, inputs: PyTree
) -> Iterator[Job]:
    """Trace the model for positions of `layout`, and choose the executor that suits `inputs`."""
    model, sharding = spec.model, spec.sharding
    with sharding.activate():
        # The data are transferred to the devices once, rather than with every call.
        args = sharding.transfer(pack(convert_args(spec.args))).tree
        density = sharding.transfer(Density.trace(model, layout, args, arithmetic.guard_gradient))
        executor = choose_executor(density, sharding, num_particles, inputs)
        writer, options = build_writer(executor, spec.options, spec.keep)
        checker = NumericsChecker.build(executor, arithmetic, model, spec.args)
        with open_monitor(spec.progress, executor.is_traced) as monitor, executor.reserve_cores():
            yield Job(executor, options, writer, monitor, checker)
