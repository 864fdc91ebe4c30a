"""Micro-batches on their way from the capturers to the trainers.

Capture runs ahead, across step boundaries, for as long as the window has room. The driver passes references along and
never fetches the states.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from actors.capture import Capture, Receipt
from actors.locality import Router
from actors.runtime.actor import Ref
from actors.runtime.group import Group
from actors.runtime.pool import Call, Pool
from pipeline.data.sampling.feeds import Bundle, Feed, Lot


class Capturer(Protocol):
    def begin_capture(self, bundle: Bundle) -> None: ...

    def finish_capture(self) -> tuple[Receipt, Capture]: ...


def submit_capture(capturers: Pool[Capturer], bundle: Bundle, node: str | None = None) -> Call[Receipt]:
    return capturers.submit_storing(Capturer.begin_capture, Capturer.finish_capture, bundle, node)


@dataclass(frozen=True)
class Window:
    """The limits on all that is being captured, waiting or being trained on at one time."""

    captures: int
    rows: float = math.inf  # all of one size, so this bounds the bytes


@dataclass
class Waits:
    """Seconds, averaged over the actors of each side."""

    trainer_wait: float = 0.0  # for features
    capturer_wait: float = 0.0  # for room in the window


@dataclass(frozen=True)
class Delivery:
    """How a micro-batch came by its states."""

    target_tokens: int  # a session's count with the first of its replies
    cached_samples: int
    local_rows: int  # that were captured on their trainer's node
    is_finite: bool
    has_new_fault: bool  # states that are not finite, of a sample or a session that no earlier one drew from


@dataclass(eq=False)
class _Captured:
    call: Call[Receipt]
    rows: int
    is_shared: bool  # by the micro-batches of a lot
    is_counted: bool = False
    known_faults: set[int] = field(default_factory=set)  # the places of its samples that have spoilt a micro-batch


@dataclass(frozen=True)
class _Underway:
    feed: Feed
    rank: int
    captures: dict[int, _Captured]  # by bundle

    @property
    def is_ready(self) -> bool:
        return all(captured.call.done for captured in self.captures.values())

    def meet_faults(self) -> list[bool]:
        """For each sample whose states are not finite, say whether it is the first to draw from those."""
        are_new = []
        for bundle, crop, _ in self.feed.excerpts:
            captured = self.captures[bundle]
            if crop in captured.call.result.not_finite:
                are_new.append(crop not in captured.known_faults)
                captured.known_faults.add(crop)
        return are_new


class Stream:
    def __init__(
        self, feeds: Iterator[tuple[Feed, int]], capturers: Pool[Capturer], trainers: Group[Any], window: Window
    ) -> None:
        """Each micro-batch comes with the rank that will train on it."""
        self._feeds = feeds
        self._router = Router(capturers.nodes, trainers.nodes)
        self._capturers = capturers
        self._trainers = trainers
        self._trainer_nodes = trainers.nodes
        self._window = window
        self._next: tuple[Feed, int] | None = None  # for which there was no room
        self._ahead: deque[_Underway] = deque()
        self._in_training: list[tuple[Future[None], _Underway]] = []
        self._lots: dict[Lot, dict[int, _Captured]] = {}  # each source's latest
        self._waits = Waits()
        trainers.while_waiting = self._wait

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for captured in self._in_store():
            captured.call.take_stored()  # or a traceback that holds the call would hold its states in the store
        self._ahead.clear()

    def hand_over(self, train: Callable[[list[Ref], bool], Future[None]]) -> Delivery:
        """Wait for the next micro-batch. `train` gets its captures and whether they are finite, and calls a trainer."""
        while not (self._ahead and self._ahead[0].is_ready):
            self._wait(self._trainers.running(), starving=True)
        underway = self._ahead.popleft()
        captures = underway.captures.values()
        stored = [one.call.stored if one.is_shared else one.call.take_stored() for one in captures]
        samples = [(underway.captures[bundle].call, crop, rows) for bundle, crop, rows in underway.feed.excerpts]
        faults = underway.meet_faults()
        self._in_training.append((train(stored, not faults), underway))

        target_tokens = sum(one.call.result.target_tokens for one in captures if not one.is_counted)
        for one in captures:
            one.is_counted = True
        node = self._trainer_nodes[underway.rank]
        return Delivery(
            target_tokens,
            cached_samples=sum(crop in call.result.cached for call, crop, _ in samples),
            local_rows=sum(int(rows.stop - rows.start) for call, _, rows in samples if call.node == node),
            is_finite=not faults,
            has_new_fault=any(faults),
        )

    def take_waits(self) -> Waits:
        """Return the waits since they were last taken."""
        waits = self._waits
        self._waits = Waits()
        return waits

    def _wait(self, running: list[Future[Any]], starving: bool = False) -> None:
        """Fill the window, then wait a short while for a capture or one of the trainers' `running` calls to end."""
        window_is_full = self._fill_window()
        if starving and self._ahead and self._ahead[0].is_ready:  # its lot was in the store
            return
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
        """Start captures until the window is full. Return False if the micro-batches ran out first."""
        self._in_training = [(call, underway) for call, underway in self._in_training if not call.done()]
        while dealt := self._next or next(self._feeds, None):
            feed, rank = self._next = dealt
            captures = self._captures_of(feed.lot)
            new = {one: sum(crop.rows for crop in feed.bundles[one]) for one in feed.needed if one not in captures}
            if new and not self._has_room(sum(new.values())):
                return True
            for bundle, rows in new.items():
                call = submit_capture(self._capturers, feed.bundles[bundle], self._router.node_for(rank))
                captures[bundle] = _Captured(call, rows, is_shared=feed.lot is not None)
            self._ahead.append(_Underway(feed, rank, {bundle: captures[bundle] for bundle in feed.needed}))
            self._next = None
        return False

    def _captures_of(self, lot: Lot | None) -> dict[int, _Captured]:
        """Return the lot's captures so far. Its source's previous lot is dropped, and is freed once trained on."""
        if lot is None:
            return {}
        if lot not in self._lots:
            self._lots = {**{other: own for other, own in self._lots.items() if other.source != lot.source}, lot: {}}
        return self._lots[lot]

    def _has_room(self, rows: int) -> bool:
        """Tell whether the window has room for these rows.

        A lot's finished captures count towards its rows but not its captures, so that the next lot can be captured.
        """
        if not (self._ahead or self._in_training):
            return True
        in_store = self._in_store()
        busy = max(1, sum(not (one.is_shared and one.call.done) for one in in_store))
        return busy < self._window.captures and rows + sum(one.rows for one in in_store) <= self._window.rows

    def _in_store(self) -> set[_Captured]:
        underway = [*self._ahead, *(one for _, one in self._in_training)]
        return {one for own in (*self._lots.values(), *(one.captures for one in underway)) for one in own.values()}
