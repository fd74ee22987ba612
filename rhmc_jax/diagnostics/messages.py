"""The findings as messages: each problem with its cause, its parameters and the remedy."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rhmc_jax.core.trees import Layout, Value
from rhmc_jax.diagnostics import convergence
from rhmc_jax.diagnostics.convergence import Findings
from rhmc_jax.diagnostics.tails import Tails

_HEAVY_KURTOSIS = 30


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    """Which options the caller used. Advice mentions no others."""

    has_num_warmup: bool = False
    has_thin: bool = False
    stores_draws: bool = True


def describe_problems(
    findings: Findings, sampled: Layout, reported: Layout, settings: Settings
) -> list[str]:
    """The problems of one run, likeliest root cause first. `findings` holds NumPy arrays."""
    if findings.interrupted:
        return ["Interrupted: these are the draws finished so far. Pass result.state to resume."]
    names, reported_names = sampled.list_names(), reported.list_names()
    problems = [
        *_describe_precision(findings, names, sampled == sampled.widen()),
        *_describe_density(findings, names),
        *_describe_mixing(findings, [*names, "the log density", *reported_names], settings),
    ]
    if findings.short_of_target.any():
        limit = "num_draws or the memory for draws" if settings.stores_draws else "num_draws"
        problems.append(
            f"target_ess was not reached for {_join(reported_names, findings.short_of_target)} "
            f"within {limit}. Pass result.state to resume for more draws."
        )
    return problems


def describe_missing_moments(tails: Tails, reported: Layout) -> list[str]:
    """Why a converged run has NaN among its estimates."""
    cases = {"mean or sd": tails.undefined_mean, "sd": tails.undefined_sd & ~tails.undefined_mean}
    return [
        f"No {moments} is reported for {_join(reported.list_names(), flags)}: the tail is too "
        "heavy for an estimate. Use quantiles of the draws."
        for moments, flags in cases.items()
        if flags.any()
    ]


def _join(names: Sequence[object], flags: Value, max_count: int = 5) -> str:
    """The `names` at which `flags` is set, as a list in a sentence."""
    # A parameter can be flagged both as sampled and as reported.
    flagged = list(dict.fromkeys(str(names[i]) for i in np.flatnonzero(flags).tolist()))
    rest = f" and {len(flagged) - max_count} more" if len(flagged) > max_count else ""
    return ", ".join(flagged[:max_count]) + rest


def _find_flat(findings: Findings) -> Value:
    # A nonlinear frame can confine a spreading ensemble enough to end warm-up, but not to mix it.
    is_unconverged = ~findings.warmed_up | findings.mixing.unmixed[: len(findings.widened)]
    return findings.widened & (is_unconverged | findings.faults.coarse_position.any())


def _describe_precision(
    findings: Findings, names: Sequence[str], is_float64: bool
) -> Iterator[str]:
    faults, flat = findings.faults, _find_flat(findings)
    float64_advice = (
        ""
        if is_float64
        else " This run could not switch to float64 by itself: call "
        'jax.config.update("jax_enable_x64", True) and start from float64 values.'
    )
    if findings.numerics.imprecise:
        yield (
            "The precision of 32 bits is too low: rounding, underflow or overflow changes the log "
            f"density, its data or a reported value.{float64_advice}"
        )
    elif findings.numerics.lacks_float64 and faults.wrong_gradient.any():
        yield f"The precision of 32 bits may be too low for this log density.{float64_advice}"
    if flat.any():  # it ends in positions too large for any precision
        yield (
            f"The density looks improper: it is flat along {_join(names, flat)}, where the "
            "scale grew by a factor of 1,000 without converging. Add a proper prior, or remove the "
            "redundant parameter."
        )
    if faults.coarse_density:
        yield (
            "The log density is too large for the float precision: rounding hides its changes. "
            f"Drop its constant terms.{float64_advice}"
        )
    if faults.coarse_position.any():
        yield (
            "The float precision is too coarse for the spread of "
            f"{_join(names, faults.coarse_position)}. Center or rescale it.{float64_advice}"
        )


def _describe_density(findings: Findings, names: Sequence[str]) -> Iterator[str]:
    faults, numerics = findings.faults, findings.numerics
    if numerics.invalid_model:
        yield (
            "A distribution of the model has an invalid parameter, or data outside its support. "
            "The same call outside jit and vmap names the site."
        )
    if numerics.nonfinite_gradient:
        yield (
            "The gradient is NaN or infinite where the log density is finite and has mass, so "
            "proposals there were rejected. Make both branches of every jnp.where finite, or make "
            "the call outside jit and vmap, where it repairs the gradient."
        )
    is_rounding = numerics.imprecise or faults.coarse_density or faults.coarse_position.any()
    if faults.wrong_gradient.any() and not is_rounding:
        yield (
            "The gradient disagrees with the log density's own changes, most clearly for "
            f"{_join(names, faults.wrong_gradient)}. Check any custom_vjp, custom_jvp or "
            "stop_gradient, any operation whose gradient is not finite, and any large terms that "
            "cancel."
        )
    if findings.unbounded:
        yield (
            f"The log density is +inf where {findings.unbounded:.0f} trajectories ended. None was "
            "accepted, but the density has a singularity or overflows: bound or fix it there."
        )


def _describe_particles(flags: Value, condition: str) -> str:
    indices = _join(range(len(flags)), flags)
    return f"{flags.sum()} of {len(flags)} particles are {condition} (particle {indices})."


def _describe_mixing(findings: Findings, names: Sequence[str], settings: Settings) -> Iterator[str]:
    mixing, dim = findings.mixing, len(findings.widened)
    has_failed = mixing.unmixed | mixing.drifting | ~findings.warmed_up
    heavy = (has_failed & (mixing.kurtosis > _HEAVY_KURTOSIS))[:dim] & ~findings.inflated[:dim]
    heavy |= findings.faults.heavy_tailed
    inspection = (
        " They lie in a second mode, or where the density is far more curved than elsewhere. "
        "Inspect result.state.particles, and reparameterize or constrain that region."
    )
    if findings.frozen.any():
        yield _describe_particles(findings.frozen, "frozen: they never moved") + inspection
    if heavy.any() and not findings.faults.incurable:
        yield (
            f"The target looks heavy-tailed in {_join(names, heavy)}, so its mean or variance "
            "may not exist. Use a lighter-tailed prior, or sample a transform such as asinh."
        )
    if findings.trapped.any():
        condition = f"trapped, and inflate the sd of {_join(names, findings.inflated)}"
        yield _describe_particles(findings.trapped, condition) + inspection
    if (diverging := findings.diverging & ~findings.frozen & ~findings.trapped).any():
        limit = convergence.MAX_PARTICLE_DIVERGENCE_RATE
        condition = f"trapped: over {limit:.0%} of their trajectories diverged"
        yield _describe_particles(diverging, condition) + inspection
    if mixing.unmixed.any():
        yield (
            f"The particles are unmixed in {_join(names, mixing.unmixed)}: R-hat is too high, so "
            "the weights of their regions are unknown. Sample separate modes one at a time, or "
            "reparameterize a slow direction." + " Or raise thin." * settings.has_thin
        )
    if findings.diverged > convergence.MAX_DIVERGENCE_RATE:
        yield (
            f"{findings.diverged:.1%} of the trajectories diverged, so part of the target is too "
            "sharply curved to be reached. Reparameterize, or use tighter priors on scales."
        )
    warmup_advice = " Or raise num_warmup, or leave it at None." * settings.has_num_warmup
    if mixing.drifting.any():
        yield (
            f"The ensemble is unconverged: {_join(names, mixing.drifting)} still drifted after "
            f"warm-up. Sample again from these particles.{warmup_advice}"
        )
    if not findings.warmed_up:
        yield (
            "Warm-up ended unconverged. Start nearer the target, or pass result.state to resume, "
            f"which warms up further.{warmup_advice}"
        )
