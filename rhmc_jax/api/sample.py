"""`sample` and `resume`."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from rhmc_jax.adaptation.history import init_history
from rhmc_jax.api.arguments import Keep, build_model, prepare_starts, validate_options
from rhmc_jax.api.job import JobSpec, WarmupOutput, open_job
from rhmc_jax.api.result import Result, SamplingError
from rhmc_jax.backends import float64
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core import validation
from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.density import LogDensity, Model
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.trees import Layout, PyTree, pack
from rhmc_jax.diagnostics.messages import Settings
from rhmc_jax.sampling.fallback import Arithmetic, run_with_fallback
from rhmc_jax.sampling.initialization import has_density_changed, scatter_particles
from rhmc_jax.sampling.state import State, StateMetadata


def sample(
    key: Array,
    logdensity: LogDensity | Model,
    init: PyTree = None,
    *,
    particles: PyTree = None,
    args: tuple[PyTree, ...] = (),
    num_particles: int | None = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    target_ess: float | None = None,
    thin: int | None = None,
    constraints: PyTree = None,
    keep: Keep = "draws",
    nonlinear: bool = True,
    mesh: Mesh | None = None,
    throw: bool = True,
    progress: bool | None = None,
) -> Result:
    """Draw from the density ∝ exp(logdensity(position, *args)), with nothing to tune.

    Args:
        key: a JAX random key.
        logdensity: a differentiable function of one position, returning a scalar.
        init: one position, any pytree; particles are scattered within 2 of it.
        particles: the starts themselves, batched on the leading axis, in place of `init`.
        args: data for `logdensity`. New data of the same shapes compiles nothing.
        num_particles: at least 16; by default it suits the device and the dimension.
        num_draws: for each particle, 100 by default. With `target_ess` the most, 10,000 by default.
        num_warmup: iterations of warm-up. None warms up until converged, within a budget.
        target_ess: sample until every parameter has this effective sample size.
        thin: trajectories for each draw. By default 1, or more if warm-up finds mixing slow.
        constraints: NumPyro constraints or transforms, shaped like the position or a prefix of
            it. Starts, `logdensity` and results all stay in the constrained space.
        keep: "draws", "moments" to store none, or a function of the position to store.
        nonlinear: whether warm-up may fit a nonlinear frame.
        mesh: devices to split the particles over; by default those that hold `particles`.
        throw: raise `SamplingError` if the run fails its convergence check, or under `jit` make its
            draws and estimates NaN. False returns the raw result.
        progress: show a progress bar; by default only in a terminal or a notebook.

    >>> import jax.numpy as jnp
    >>> result = sample(jax.random.key(0), lambda x: -jnp.sum((x - 3) ** 2) / 2, jnp.zeros(2))
    >>> result.mean.round(1)
    Array([3., 3.], dtype=float32)
    """
    validation.validate_key(key)
    if (init is None) == (particles is None):
        raise ValueError("Give either init, one position, or particles, a batch of them.")
    if num_warmup is not None:
        num_warmup = validation.validate_count("num_warmup", num_warmup, minimum=0)
    model, args = build_model(logdensity, args, constraints)
    sharding = ParticleSharding.infer(mesh, particles)
    options = validate_options(num_draws, thin, target_ess, keep)
    spec = JobSpec(model, args, sharding, options, keep, progress)
    key_data = sharding.replicate(jax.random.key_data(key))
    stream = (key_data, np.uint32(0))
    metadata = StateMetadata(model.postprocess_fn is not None, str(jax.random.key_impl(key)))

    def attempt(arithmetic: Arithmetic) -> Result:
        starts, layout, count = prepare_starts(
            model, args, init, particles, num_particles, sharding
        )
        layout = layout.widen() if arithmetic.float64 else layout
        starts = sharding.replicate(starts) if particles is None else sharding.split(starts, axis=0)
        with open_job(spec, arithmetic, layout, count, (key_data, starts)) as job:
            if init is None:
                positions = job.executor.call(Layout.stack_particles, layout, starts.numbers)
            else:
                positions = scatter_particles(key_data, layout, starts, count)
            evaluated = job.evaluate_starts(positions)
            warmup = job.warm_up(evaluated, stream, metadata, num_warmup, nonlinear)
            return job.sample(warmup, allows_retries=num_warmup is None)

    return _deliver_result(run_with_fallback(attempt, Arithmetic()), spec, num_warmup, throw)


def resume(
    logdensity: LogDensity | Model,
    state: State,
    *,
    args: tuple[PyTree, ...] = (),
    num_draws: int | None = None,
    target_ess: float | None = None,
    thin: int | None = None,
    constraints: PyTree = None,
    keep: Keep = "draws",
    mesh: Mesh | None = None,
    throw: bool = True,
    progress: bool | None = None,
) -> Result:
    """Continue from `result.state` with the same draws that a longer run would have made.

    If the density has changed, or warm-up was unfinished, it warms up again first. The result
    covers the new draws only.

    Args:
        logdensity: as in `sample`.
        state: `result.state`, or a state from `load`.
        args: data for `logdensity`.
        num_draws: for each particle, 100 by default. With `target_ess` the most, 10,000 by default.
        target_ess: sample until every parameter has this effective sample size.
        thin: trajectories for each draw.
        constraints: those of the first run.
        keep: "draws", "moments" to store none, or a function of the position to store.
        mesh: devices to split the particles over; by default those that hold `state`.
        throw: as in `sample`.
        progress: show a progress bar; by default only in a terminal or a notebook.
    """
    if not isinstance(state, State):
        raise TypeError(
            f"state must be result.state or rhmc.load(path); got {type(state).__name__}."
        )
    model, args = build_model(logdensity, args, constraints)
    if (model.postprocess_fn is not None) != state.metadata.has_postprocess_fn:
        raise ValueError("Resume with the same constraints, or the same model, as the first run.")
    sharding = ParticleSharding.infer(mesh, state.ensemble.point)
    options = validate_options(num_draws, thin, target_ess, keep)
    spec = JobSpec(model, args, sharding, options, keep, progress)
    needs_x64 = state.layout.dtype == np.float64 and not is_x64_enabled()
    if needs_x64 and not float64.can_switch_to_float64():
        raise ValueError(
            "This state is in float64, which jit, vmap and scan would round to float32. Resume "
            'outside them, or call jax.config.update("jax_enable_x64", True) first.'
        )

    def attempt(arithmetic: Arithmetic) -> Result:
        start = (state.widen() if arithmetic.float64 else state).shard(sharding)
        cached, nonlinear = start.ensemble.point.untransformed, start.frame.nonlinear is not None
        with open_job(spec, arithmetic, start.layout, len(cached.logdensity), start) as job:
            start = jax.device_get(start) if job.executor.uses_host_memory else start
            evaluated, stream = job.evaluate_starts(cached.position), start.ensemble[1:]
            is_stale = ~start.warmed_up | job.executor.call(has_density_changed, cached, evaluated)
            warmup = job.executor.apply_if(
                is_stale,
                lambda _: job.warm_up(evaluated, stream, start.metadata, None, nonlinear),
                WarmupOutput(start, np.int32(1), init_history(start.layout.dtype)),
            )
            return job.sample(warmup, allows_retries=is_stale)

    return _deliver_result(run_with_fallback(attempt, Arithmetic(needs_x64)), spec, None, throw)


def _deliver_result(result: Result, spec: JobSpec, num_warmup: int | None, throw: bool) -> Result:
    """Return `result`, unless `throw` is set and it has not converged."""
    has_thin, stores_draws = spec.options.thin is not None, spec.keep != "moments"
    settings = Settings(num_warmup is not None, has_thin, stores_draws)
    result = dataclasses.replace(result, labels=spec.model.labels, settings=settings)
    if is_traced(result.converged):
        return _invalidate_unconverged(result) if throw else result
    result = float64.export_arrays(result)
    if result.findings.interrupted:
        warnings.warn(result.problems[0], RuntimeWarning, stacklevel=3)
    elif throw and not result.converged:
        raise SamplingError(result)
    return result


def _invalidate_unconverged(result: Result) -> Result:
    """Put NaN in place of the draws and estimates of a run that did not converge."""

    def invalidate(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jnp.where(result.converged, leaf, jnp.nan) if is_float else leaf

    members = {
        name: getattr(result, name) for name in ("draws", "mean", "sd", "mcse", "ess", "rhat")
    }
    return dataclasses.replace(result, **jax.tree.map(invalidate, pack(members)).tree)
