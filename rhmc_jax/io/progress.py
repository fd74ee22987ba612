"""The progress bar, and the handler of Ctrl-C."""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tqdm import tqdm

from rhmc_jax.core.trees import Value


@dataclasses.dataclass
class ProgressMonitor:
    """The loops consult it between compiled calls, so it changes no draw."""

    is_visible: bool
    is_interrupted: bool = False
    bar: Any = None

    def show_progress(self, label: str, count: Value, total: Value) -> None:
        if not self.is_visible:
            return
        total = None if total is None else int(total)
        if self.bar is None or self.bar.desc != label:
            self.close()
            self.bar = tqdm(desc=label, total=total)
        self.bar.total = total
        self.bar.update(int(count) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def handle_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        """Stop at the next block, where the state is consistent. A second Ctrl-C stops at once."""
        if self.is_interrupted:
            raise KeyboardInterrupt
        self.is_interrupted = True


@contextlib.contextmanager
def open_monitor(progress: bool | None, is_traced: bool) -> Iterator[ProgressMonitor]:
    """While the run is being traced there is no progress, and no result for Ctrl-C to return."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    monitor = ProgressMonitor(progress and not is_traced)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(monitor.close)
        # Only the main thread receives signals, and a program's own handler is left in place.
        is_main = threading.current_thread() is threading.main_thread()
        has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_main and has_default_handler and not is_traced:
            cleanup.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, monitor.handle_interrupt)
        yield monitor
