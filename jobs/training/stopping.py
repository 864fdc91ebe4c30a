"""Turn Ctrl-C and SIGTERM into a request that the driver answers between two operations."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.reporting.console import warn


class StopRequested(KeyboardInterrupt):
    pass


class Stopper:
    def __init__(self) -> None:
        self._requested = False
        self._held = False

    def check(self) -> None:
        if self._requested and not self._held:
            raise StopRequested

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put a request off, for work that must finish once it has begun."""
        before = self._held
        self._held = True
        try:
            yield
        finally:
            self._held = before

    @contextmanager
    def listening(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._request) for number in signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _request(self, number: int, frame: object) -> None:
        if self._requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._requested = True
        warn("Stopping after a checkpoint. Press Ctrl-C again to stop without one.")
