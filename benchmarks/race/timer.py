"""A timer that separates compilation time from run time."""

import builtins
import contextlib
import fcntl
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax.monitoring

_COMPILE_EVENTS = "/jax/core/compile/"  # Tracing, lowering and XLA's compilation.


class Timer:
    """Counts time only inside `measure_time()`, so that evaluating the draws is excluded.

    All timers on a machine share an exclusive file lock, which is released during compilation. Time
    spent waiting for the lock is not counted.
    """

    def __init__(self) -> None:
        self._state_lock, self._lock_fd = threading.Lock(), os.open(__file__, os.O_RDONLY)
        self._seconds = {"running": 0.0, "compiling": 0.0, "stopped": 0.0}
        self._lock_depth, self._timing_depth, self._compilation_depth = 0, 0, 0
        self._last_update_time = time.perf_counter()
        jax.monitoring.register_scalar_listener(self._handle_event_start)
        jax.monitoring.register_event_duration_secs_listener(self._handle_event_end)

    def measure_time(self) -> contextlib.AbstractContextManager[None]:
        """Hold the device lock and count the elapsed time."""
        return self.lock_device(timed=True)

    @contextlib.contextmanager
    def lock_device(self, timed: bool = False) -> Iterator[None]:
        """Hold the device lock, because even untimed work would slow another timer's run.

        Args:
            timed: Whether to count the elapsed time.
        """
        self._update_state(lock_delta=1, timing_delta=timed)
        try:
            yield
        finally:
            self._update_state(lock_delta=-1, timing_delta=-timed)

    @contextlib.contextmanager
    def count_imports_as_compilation(self) -> Iterator[None]:
        """Count lazy imports as compilation, because both occur once per process."""
        original_import = builtins.__import__

        def import_with_timing(name: str, *args: Any, **options: Any) -> Any:
            if name in sys.modules:
                return original_import(name, *args, **options)
            self._update_state(compilation_delta=1)
            try:
                return original_import(name, *args, **options)
            finally:
                self._update_state(compilation_delta=-1)

        builtins.__import__ = import_with_timing  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.__import__ = original_import

    @property
    def run_seconds(self) -> float:
        self._update_state()
        return self._seconds["running"]

    @property
    def compile_seconds(self) -> float:
        self._update_state()
        return self._seconds["compiling"]

    def _handle_event_start(self, event: str, value: float, **_: Any) -> None:
        self._update_state(compilation_delta=event.startswith(_COMPILE_EVENTS))

    def _handle_event_end(self, event: str, duration_secs: float, **_: Any) -> None:
        self._update_state(compilation_delta=-event.startswith(_COMPILE_EVENTS))

    def _update_state(
        self, lock_delta: int = 0, timing_delta: int = 0, compilation_delta: int = 0
    ) -> None:
        """Add the elapsed time to the current activity, then apply the nesting-depth changes."""
        with self._state_lock:
            now, was_locked = time.perf_counter(), self._needs_file_lock
            self._seconds[self._activity] += now - self._last_update_time
            self._lock_depth += lock_delta
            self._timing_depth += timing_delta
            self._compilation_depth += compilation_delta
            if was_locked != self._needs_file_lock:
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN if was_locked else fcntl.LOCK_EX)
                now = time.perf_counter()
            self._last_update_time = now

    @property
    def _needs_file_lock(self) -> bool:
        return self._lock_depth > 0 and not self._compilation_depth

    @property
    def _activity(self) -> str:
        if not self._timing_depth:
            return "stopped"
        return "compiling" if self._compilation_depth else "running"
