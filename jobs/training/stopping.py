"""Turn Ctrl-C, SIGTERM and the drain of a node into a request that the driver answers between two operations."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from actors.runtime.draining import check_places
from actors.runtime.interrupts import handling_signals, stop_requested
from actors.runtime.placement import Placement
from jobs.reporting.console import warn


class StopRequested(KeyboardInterrupt):
    pass


class Stopper:
    def __init__(self) -> None:
        self._in_use: list[Placement] = []
        self._requested = False
        self._held = False

    def check(self) -> None:
        if self._requested and not self._held:
            raise StopRequested

    def check_places(self, placements: list[Placement]) -> None:
        if not self._held:
            check_places(placements + self._in_use)

    @contextmanager
    def using(self, placements: list[Placement]) -> Iterator[None]:
        """Have `check_places` look at these too, whose actors are in no pool."""
        self._in_use = placements
        try:
            yield
        finally:
            self._in_use = []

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
        with handling_signals(self._request):
            yield
        self.check()

    def _request(self, number: int, frame: object) -> None:
        if self._requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._requested = True
        stop_requested.set()
        warn("Stopping after a checkpoint. Press Ctrl-C again to stop without one.")
