"""The interface of an adaptation stage, and the state that the stages share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from rhmc_jax.adaptation.kernel_parameters import TargetScales
from rhmc_jax.adaptation.outliers import OutlierState
from rhmc_jax.adaptation.stationarity import StationarityWindow
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Layout, Value
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.kernels.synchronous import EnsembleState, KernelParameters, TransitionRequest


class WarmupSchedule(NamedTuple):
    """The counters and flags that decide which stage is due."""

    max_iterations: Value
    is_fixed_length: Value  # whether warm-up runs to `max_iterations` even if it has converged
    round_count: Value
    iteration_count: Value
    gradient_count: Value
    phase_round_count: Value  # rounds since tuning last began; 0 in burn-in
    last_drift_round: Value  # `phase_round_count` when the ensemble last drifted
    stalled_round_count: Value  # since `best_logdensity` last rose
    best_logdensity: Value  # the highest median so far
    next_inspection: Value  # a `gradient_count`
    remaining_fits: Value  # of the nonlinear frame
    last_fit_round: Value
    is_converged: Value
    should_abort: Value
    initial_spread: Array
    has_unbounded_scale: Value  # for each coordinate, whether it spread as a flat direction would


class WarmupState(NamedTuple):
    layout: Layout
    ensemble: EnsembleState
    frame: AdaptedFrame
    parameters: KernelParameters
    scales: TargetScales
    outliers: OutlierState
    abandoned: Evaluation  # each particle before its last restart; of log density −inf if none
    window: StationarityWindow
    schedule: WarmupSchedule
    history: Value  # the columns of a `History`


class Stage(NamedTuple):
    """Pure functions of fixed-shape arrays, which `sampling.warmup.run_warmup` runs.

    A stage that is due repeats `update(state, response to request(state))` until it is finished.
    Its state is the `WarmupState`, unless it has `init` and `finalize` to convert that.
    """

    is_due: Callable[[WarmupState], Value]
    request: Callable[[Any], TransitionRequest | Array]  # transitions, or positions to evaluate
    update: Callable[[Any, Any], Any]
    is_finished: Callable[[Any], Value]
    init: Callable[[WarmupState], Any] | None = None
    finalize: Callable[[Any], WarmupState] | None = None
    is_applicable: Callable[[WarmupState], bool] = lambda _: True  # from the structure alone


def update_schedule(state: WarmupState, **changes: Value) -> WarmupState:
    return state._replace(schedule=state.schedule._replace(**changes))
