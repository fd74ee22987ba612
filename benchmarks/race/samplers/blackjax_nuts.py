"""BlackJAX's NUTS, after its window adaptation."""

from typing import Any

import blackjax
import jax
from blackjax.adaptation.base import get_filter_adapt_info_fn

from benchmarks.race.samplers.loop import (
    WARMUP_STEP_COUNT,
    IndependentChainSampler,
    StepResult,
    bind_logdensity,
)
from benchmarks.targets import Target


def _build_nuts(target: Target, adaptation: Any, **options: Any) -> IndependentChainSampler:
    logdensity = bind_logdensity(target)

    def init_chain(key: jax.Array, position: jax.Array) -> Any:
        return adaptation(blackjax.nuts, logdensity, **options).run(
            key, position, WARMUP_STEP_COUNT
        )[0]

    def take_step(key: jax.Array, adapted: Any) -> StepResult:
        state, info = blackjax.nuts(logdensity, **adapted.parameters).step(key, adapted.state)
        return StepResult(adapted._replace(state=state), state.position, info.num_integration_steps)

    return IndependentChainSampler(init_chain, take_step, discard_count=0)


def build_diagonal(target: Target) -> IndependentChainSampler:
    return _build_nuts(
        target, blackjax.window_adaptation, adaptation_info_fn=get_filter_adapt_info_fn()
    )


def build_low_rank(target: Target) -> IndependentChainSampler:
    """Use up to rank 100: the default, 10, is too low if every direction has a different scale."""
    options = {"max_rank": min(target.dim, 100), "gradient_based_init": True}
    return _build_nuts(target, blackjax.window_adaptation_low_rank, **options)
