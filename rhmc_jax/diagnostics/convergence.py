"""The convergence check, as arrays, so that it exists under `jit` too."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from rhmc_jax.core.arrays import xp
from rhmc_jax.core.trees import Value
from rhmc_jax.diagnostics import moments, tails
from rhmc_jax.diagnostics.faults import Faults
from rhmc_jax.diagnostics.moments import Estimates, Mixing
from rhmc_jax.diagnostics.numerics import Numerics
from rhmc_jax.kernels.synchronous import TransitionCounts

MAX_DIVERGENCE_RATE = 0.005  # of all trajectories
MAX_PARTICLE_DIVERGENCE_RATE = 0.5  # of one particle's


class Findings(NamedTuple):
    """All the evidence. `mixing` and `inflated` have a row for each sampled coordinate, one for
    the log density, and then, given a `postprocess_fn`, one for each reported coordinate."""

    warmed_up: Array
    widened: Array  # for each sampled coordinate, whether its scale grew without bound in warm-up
    faults: Faults
    numerics: Numerics
    mixing: Mixing
    inflated: Array  # trapped particles dominate the variance
    tails: tails.Tails  # for each reported coordinate
    frozen: Array  # for each particle, whether it never moved
    trapped: Array  # whether it inflated a variance
    diverging: Array  # whether most of its trajectories diverged
    acceptance: Array  # this and the next two are fractions of all trajectories
    diverged: Array
    blocked: Array  # by a boundary of the support, which is harmless
    unbounded: Array  # how many trajectories ended where the log density is +inf
    short_of_target: Array  # for each reported coordinate
    interrupted: Value


class Report(NamedTuple):
    estimates: Array  # the rows of `Estimates`, for the reported coordinates
    findings: Findings
    shortfall: Array  # `target_ess` over the smallest ESS, and at least 1
    blocked_rate: Array  # for each particle


class ConvergenceStatus(NamedTuple):
    is_converged: Array
    is_undecided: Array  # only slow mixing fails the check, so more draws may pass it


def assess_run(
    sums: moments.Sums,
    counts: TransitionCounts,
    *,
    iteration_count: Array,
    is_frozen: Array,
    faults: Faults,
    tail_exponent: Array,
    warmed_up: Array,
    widened: Array,
    target_ess: Value,
) -> Report:
    """Report on the draws in `sums`. `tail_exponent` is for the reported coordinates."""
    dim, row_count = len(widened), len(sums.center)
    estimates, mixing = moments.summarize_sums(sums)
    evidence = (moments.sum_squared_deviations(sums), sums.peaks, sums.counts.sum())
    all_tails, trapped = tails.assess_tails(*evidence), tails.find_trapped(*evidence)
    # A heavy-tailed reported quantity fails these tests by chance, so that voids only its sd.
    is_tested = (np.arange(row_count) <= dim) | ~all_tails.heavy
    is_noisy = ~is_tested & (trapped.any(axis=1) | mixing.unmixed | mixing.drifting)
    all_tails = all_tails._replace(undefined_sd=all_tails.undefined_sd | is_noisy)
    trapped &= is_tested[:, None]
    reported = slice(dim + 1, None) if row_count > dim + 1 else slice(dim)
    estimates, reported_tails = jax.tree.map(lambda rows: rows[reported], (estimates, all_tails))
    rates = TransitionCounts(*(row / iteration_count for row in counts))
    findings = Findings(
        warmed_up=warmed_up,
        widened=widened,
        faults=faults,
        numerics=Numerics(*[np.False_] * len(Numerics._fields)),
        mixing=Mixing(mixing.unmixed & is_tested, mixing.drifting & is_tested, mixing.kurtosis),
        inflated=trapped.any(axis=1),
        tails=tails.add_power_laws(reported_tails, tail_exponent, mixing.kurtosis[reported]),
        frozen=is_frozen,
        trapped=trapped.any(axis=0),
        diverging=rates.diverged > MAX_PARTICLE_DIVERGENCE_RATE,
        acceptance=rates.acceptance.mean(),
        diverged=rates.diverged.mean(),
        blocked=rates.blocked.mean(),
        unbounded=counts.unbounded.sum(),
        short_of_target=estimates.ess < target_ess,
        interrupted=np.False_,
    )
    shortfall = xp.where(findings.short_of_target, target_ess / estimates.ess, 1).max()
    return Report(xp.stack(estimates), findings, shortfall, rates.blocked)


def get_status(findings: Findings) -> ConvergenceStatus:
    """Whether the chain has converged, apart from its arithmetic and `target_ess`."""
    has_failed = (
        ~findings.warmed_up
        | findings.faults.incurable
        | findings.faults.heavy_tailed.any()
        | ~(findings.diverged <= MAX_DIVERGENCE_RATE)
        | (findings.unbounded > 0)
        | findings.mixing.drifting.any()
        | findings.trapped.any()
    )
    is_slow = findings.mixing.unmixed.any() | (findings.frozen | findings.diverging).any()
    return ConvergenceStatus(~has_failed & ~is_slow, ~has_failed & is_slow)


def merge_findings(recorded: Findings, checked: Findings) -> Findings:
    """`target_ess` applies to the `recorded` draws, and `checked` ones can dilute an outlier."""
    return checked._replace(
        inflated=recorded.inflated | checked.inflated,
        tails=jax.tree.map(xp.logical_or, recorded.tails, checked.tails),
        trapped=recorded.trapped | checked.trapped,
        short_of_target=recorded.short_of_target,
    )


def conclude_run(
    recorded: Report, checked: Report, numerics: Numerics, is_interrupted: Value
) -> tuple[Estimates, Findings, Array]:
    """Return the estimates of the recorded draws, the findings, and whether the run converged."""
    findings = merge_findings(recorded.findings, checked.findings)
    findings = findings._replace(numerics=numerics, interrupted=xp.asarray(is_interrupted))
    has_failed = xp.stack([*numerics[:-1], is_interrupted, findings.short_of_target.any()]).any()
    mean, sd, mcse, ess, _ = recorded.estimates
    is_frozen = findings.frozen.any()  # which voids every standard error
    estimates = Estimates(
        mean=mean,
        sd=xp.where(findings.tails.undefined_sd, np.nan, sd),
        mcse=xp.where(is_frozen, np.inf, mcse),
        ess=xp.where(is_frozen, 0, ess),
        rhat=Estimates(*checked.estimates).rhat,
    )
    estimates = Estimates(*xp.where(findings.tails.undefined_mean, np.nan, xp.stack(estimates)))
    return estimates, findings, get_status(findings).is_converged & ~has_failed
