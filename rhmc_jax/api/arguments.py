"""The arguments of the public functions, validated and converted before anything is compiled."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from rhmc_jax.backends import memory, platform
from rhmc_jax.backends.executor import Executor
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core import validation
from rhmc_jax.core.conversion import convert_args, convert_position
from rhmc_jax.core.density import Evaluation, LogDensity, Model
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.tracing import trace_schedule
from rhmc_jax.core.trees import Layout, PackedTree, PyTree, pack
from rhmc_jax.frames.base import Frame, Identity
from rhmc_jax.integrators import Splitting
from rhmc_jax.io.buffers import DrawWriter
from rhmc_jax.kernels.dynamics import Dynamics
from rhmc_jax.kernels.transition import METROPOLIS, UNADJUSTED
from rhmc_jax.sampling.segments import SamplingOptions
from rhmc_jax.times import Law, Schedule, validate_schedule

Keep = Literal["draws", "moments"] | Callable[[PyTree], PyTree]

MIN_PARTICLES = 16  # every diagnostic compares particles with each other
_DEFAULT_DRAWS, _DEFAULT_MAX_DRAWS = 100, 10_000


def build_model(
    logdensity: LogDensity | Model, args: tuple[PyTree, ...], constraints: PyTree
) -> tuple[Model, tuple[PyTree, ...]]:
    """Return the model to sample, and the arguments that follow the position in its functions."""
    args = convert_args(args)
    if isinstance(logdensity, Model):
        if constraints is not None:
            raise ValueError("This model has its own constraints: leave constraints unset.")
        return logdensity, args
    if not callable(logdensity):
        raise TypeError(f"logdensity must be a function; got {type(logdensity).__name__}.")
    if constraints is None:
        return Model(logdensity), args
    from rhmc_jax.interop.constraints import build_constrained_model

    return build_constrained_model(logdensity), (constraints, *args)


def prepare_starts(
    model: Model,
    args: tuple[PyTree, ...],
    init: PyTree,
    particles: PyTree,
    num_particles: int | None,
    sharding: ParticleSharding,
) -> tuple[PackedTree, Layout, int]:
    """Return `init` or `particles` in the sampled coordinates, its layout, and a count."""
    name, starts = ("particles", particles) if init is None else ("init", init)
    starts = convert_position(name, starts)
    if model.unconstrain is not None:
        starts = model.unconstrain(name, starts, int(init is None), *convert_args(args))
    if init is None:
        layout, count = validation.validate_particles(name, starts)
        if num_particles not in (None, count):
            raise ValueError(
                f"num_particles is {num_particles}, but particles holds {count}. Omit it."
            )
    else:
        layout = validation.validate_position(name, starts)
        default = platform.default_num_particles(layout.size)
        default += -default % sharding.device_count
        count = default if num_particles is None else num_particles
    if validation.validate_count("num_particles", count) < MIN_PARTICLES:
        raise ValueError(
            f"{count} particles are too few: warm-up and diagnostics compare particles with each "
            f"other. Use at least {MIN_PARTICLES}; hundreds usually cost no more time."
        )
    sharding.check_divisible(count)
    memory.check_ensemble_fits(layout, count, sharding)
    return pack(starts), layout, int(count)


def validate_options(num_draws: Any, thin: Any, target_ess: Any, keep: Keep) -> SamplingOptions:
    if not (callable(keep) or keep in ("draws", "moments")):
        raise ValueError(f'keep must be "draws", "moments" or a function; got {keep!r}.')
    if is_traced(target_ess):
        raise TypeError("target_ess must be a Python number, not a traced value: make it static.")
    if num_draws is None:
        num_draws = _DEFAULT_DRAWS if target_ess is None else _DEFAULT_MAX_DRAWS
    return SamplingOptions(
        validation.validate_count("num_draws", num_draws),
        None if thin is None else validation.validate_count("thin", thin),
        None if target_ess is None else validation.validate_positive("target_ess", target_ess),
    )


def build_writer(
    executor: Executor, options: SamplingOptions, keep: Keep
) -> tuple[DrawWriter | None, SamplingOptions]:
    """Return the writer for `keep`, and `options` with `num_draws` limited to the free memory."""
    if keep == "moments":
        return None, options
    writer = DrawWriter.build(executor, keep if callable(keep) else None)
    if options.target_ess is None:
        writer.check_fits(options.num_draws)
        return writer, options
    if executor.is_traced:
        raise ValueError('Shapes are fixed under jit and vmap, so target_ess needs keep="moments".')
    # A draw is worth about one sample at best, and a growing buffer is briefly held twice.
    writer.check_fits(min(options.num_draws, 1 + int(options.target_ess / executor.num_particles)))
    return writer, options._replace(num_draws=min(options.num_draws, max(writer.max_draws // 2, 1)))


def build_dynamics(
    times: Schedule,
    step_size: Any,
    adjust: bool,
    integrator: Splitting,
    frame: Frame | None,
    persistence: Any,
) -> Dynamics:
    """Validate the settings that `run` and `kernel` share, and trace `times` as it is now."""
    if not isinstance(integrator, Splitting):
        raise TypeError(
            f"integrator must be one such as rhmc.integrators.leapfrog; got {integrator!r}."
        )
    if frame is not None and not (hasattr(frame, "forward") and hasattr(frame, "inverse")):
        raise TypeError(f"frame must be one such as rhmc.frames.Diagonal; got {frame!r}.")
    times = validate_schedule(times)
    return Dynamics(
        times if isinstance(times, Law) else trace_schedule(times),
        validation.validate_number("step_size", step_size, lambda h: h > 0, "positive"),
        METROPOLIS if adjust else UNADJUSTED,
        integrator,
        Identity() if frame is None else frame,
        validation.validate_number(
            "persistence", persistence, lambda rho: 0 <= rho < 1, "at least 0 and below 1"
        ),
    )


@jax.custom_jvp
def forbid_derivatives(particles: Evaluation) -> Evaluation:
    """Every input that a derivative of `sample` could be taken by reaches the evaluated starts."""
    return particles


@forbid_derivatives.defjvp
def _raise_on_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "sample cannot be differentiated, because its warm-up adapts to the density. Use rhmc.run, "
        "which can, or apply jax.lax.stop_gradient to what goes into sample."
    )
