"""Micro-batches on their way from the capturers to the trainers.

Capture runs ahead, across step boundaries, until `window` micro-batches are being captured, waiting or being trained
on. The driver passes references along and never fetches the states.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, Self

from actors.capture import Capture, Receipt
from actors.locality import Router
from actors.runtime.actor import Ref
from actors.runtime.group import Group
from actors.runtime.pool import Call, Pool
from pipeline.blocks import MicroBatch


class Capturer(Protocol):
    def begin_capture(self, batch: MicroBatch) -> None: ...

    def finish_capture(self) -> tuple[Receipt, Capture]: ...


def submit_capture(capturers: Pool[Capturer], batch: MicroBatch, node: str | None = None) -> Call[Receipt]:
    return capturers.submit_storing(Capturer.begin_capture, Capturer.finish_capture, batch, node)


@dataclass
class Waits:
    """Seconds, averaged over the actors of each side."""

    trainer_wait: float = 0.0  # for features
    capturer_wait: float = 0.0  # for room in the window


class Stream:
    def __init__(
        self, batches: Iterator[tuple[MicroBatch, int]], capturers: Pool[Capturer], trainers: Group[Any], window: int
    ) -> None:
        """Each micro-batch comes with the rank that will train on it."""
        self._batches = batches
        self._router = Router(capturers.nodes, trainers.nodes)
        self._capturers = capturers
        self._trainers = trainers
        self._window = window
        self._ahead: deque[Call[Receipt]] = deque()
        self._in_training: list[Future[None]] = []
        self._waits = Waits()
        trainers.while_waiting = self._wait

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for call in self._ahead:
            call.take_stored()  # or a traceback that holds the call would hold its states in the store
        self._ahead.clear()

    def hand_over(self, train: Callable[[Ref, Receipt], Future[None]]) -> tuple[Receipt, str]:
        """Wait for the next capture, and pass it to `train`, which returns a trainer's call. Return its node too."""
        while not (self._ahead and self._ahead[0].done):
            self._wait(self._trainers.running(), starving=True)
        call = self._ahead.popleft()
        self._in_training.append(train(call.take_stored(), call.result))
        return call.result, call.node

    def take_waits(self) -> Waits:
        """Return the waits since they were last taken."""
        waits = self._waits
        self._waits = Waits()
        return waits

    def _wait(self, running: list[Future[Any]], starving: bool = False) -> None:
        """Fill the window, then wait a short while for a capture or one of the trainers' `running` calls to end."""
        window_is_full = self._fill_window()
        trainers_idle = self._trainers.idle_share()
        capturers_idle = self._capturers.idle_share()
        start = time.monotonic()
        self._capturers.wait(running)
        seconds = time.monotonic() - start
        if starving:
            self._waits.trainer_wait += seconds * trainers_idle
        if window_is_full:
            self._waits.capturer_wait += seconds * capturers_idle

    def _fill_window(self) -> bool:
        """Return whether it is full, as it is until the micro-batches run out."""
        self._in_training = [call for call in self._in_training if not call.done()]
        while len(self._ahead) + len(self._in_training) < self._window:
            dealt = next(self._batches, None)
            if dealt is None:
                return False
            batch, rank = dealt
            self._ahead.append(submit_capture(self._capturers, batch, self._router.node_for(rank)))
        return True
