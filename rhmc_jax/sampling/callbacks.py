"""The interfaces through which the loops reach the side effects in `io`."""

from typing import Any, Protocol

from rhmc_jax.core.trees import Value
from rhmc_jax.kernels.synchronous import DrawBlock


class Monitor(Protocol):
    is_interrupted: bool

    def show_progress(self, label: str, count: Value, total: Value) -> None: ...


class Writer(Protocol):
    def resize(self, buffers: Any, num_draws: int) -> Any:
        """Return buffers for `num_draws` draws that begin with those of `buffers`, if not None."""

    def write(self, buffers: Any, block: DrawBlock, start: Value) -> Any:
        """Store `block` from draw `start` on, and drop what lies beyond the end of `buffers`."""
