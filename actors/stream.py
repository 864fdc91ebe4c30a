"""Rows on their way from the capture actors to the trainers.

Capture runs ahead, across step boundaries, until `window` rows are being captured, waiting or being trained on. The
driver passes references along and never fetches the states.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from actors.capturer import Receipt
from actors.pool import Call, Pool
from pipeline.blocks import Row


class Consumer(Protocol):
    @property
    def rows_in_hand(self) -> int: ...

    def running(self) -> list[Any]: ...

    def idle_share(self) -> float: ...


@dataclass
class Waits:
    """Seconds, averaged over the actors of each side."""

    trainer_wait: float = 0.0  # for features
    capturer_wait: float = 0.0  # for room in the window


class Stream:
    def __init__(self, rows: Iterator[Row], capturers: Pool, trainers: Consumer, window: int) -> None:
        self._rows, self._capturers, self._trainers, self._window = rows, capturers, trainers, window
        self._ahead: deque[Call] = deque()
        self._waits = Waits()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None:
        for call in self._ahead:
            del call.refs[1:]  # or a traceback that holds the call would hold its row in the store

    def next(self) -> tuple[Any, Receipt]:
        """A reference to the next row's capture. Hand it to a trainer before asking again."""
        while not (self._ahead and self._ahead[0].done):
            self.wait(self._trainers.running(), starving=True)
        call = self._ahead.popleft()
        return call.refs.pop(), call.result

    def wait(self, running: list[Any], starving: bool = False) -> None:
        """Fill the window, then wait a short while for a capture or one of the trainers' `running` calls to end."""
        while (room := len(self._ahead) + self._trainers.rows_in_hand < self._window) and (
            row := next(self._rows, None)
        ):
            self._ahead.append(self._capturers.submit("capture", row, returns=2))
        trainers_idle, capturers_idle = self._trainers.idle_share(), self._capturers.idle_share()
        start = time.monotonic()
        self._capturers.wait(running)
        seconds = time.monotonic() - start
        self._waits.trainer_wait += seconds * trainers_idle * starving
        self._waits.capturer_wait += seconds * capturers_idle * (not room)

    def take_waits(self) -> Waits:
        """Since the last call."""
        waits, self._waits = self._waits, Waits()
        return waits
