"""Actors that each hold the target. One that dies or hangs is replaced, and its calls are made again."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import ray
from ray.exceptions import RayError

from actors.runtime.actor import Actor, Ref
from actors.runtime.draining import check_places
from actors.runtime.faults import Attempts, Fault, describe, failure
from actors.runtime.interrupts import stop_requested
from actors.runtime.placement import Placement

POLL_SECONDS = 0.1
PULSE_SECONDS = 1
START_SECONDS = 120  # that a new process gets for its imports, however short the timeout
CLOSE_SECONDS = 30
WHO = "an actor running the target"
MEMORY_CURE = "Lower train.row_tokens, data.max_length or decode.batch_size, or raise target.tensor_parallel."

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


@dataclass(frozen=True)
class Supervision:
    timeout: float  # for a call without progress
    restarts: int
    warn: Callable[[str], None]
    check: Callable[[], None] = lambda: None  # runs all through every wait, and may raise to end it
    check_places: Callable[[list[Placement]], None] = check_places  # likewise, with the pool's own


@dataclass
class Call(Generic[R]):
    method: str
    arguments: tuple[Any, ...] = ()
    named: dict[str, Any] = field(default_factory=dict)
    # A method that takes the arguments instead, and is sent early, so that the actor can work ahead.
    # Such a call has two results. The first is fetched, and the second stays in the store.
    beginning: str | None = None
    has_begun: bool = False
    movable: bool = False  # to another actor, if its own dies
    attempts: Attempts | None = None
    node: str = ""  # of the actor that has it
    stored: Ref | None = None  # that second result
    done: bool = False
    result: R = field(init=False, repr=False, compare=False)

    def take_stored(self) -> Ref:
        """Give up the reference, so that the store can free the result once its reader is done."""
        stored = self.stored
        self.stored = None
        return stored


@dataclass
class _Worker:
    placement: Placement
    actor: Actor[Any]
    attempts: Attempts
    calls: deque[Call[Any]] = field(default_factory=deque)  # only the oldest has been made
    answer: Future[Any] = field(default_factory=Future)  # to that one
    since: float = 0.0  # when it was made, or last showed progress
    beat: bytes | None = None
    felt: float = 0.0  # when its pulse was last read
    has_answered: bool = False
    is_restarting: bool = False


class Pool(Generic[A]):
    """Runs calls on a set of actors. Each must have a method `close`, which is called before it ends."""

    def __init__(
        self, placements: list[Placement], supervision: Supervision, start: Callable[[Placement], Actor[A]]
    ) -> None:
        self._supervision = supervision
        self._start = start
        self._openings: list[str] = []
        self._findings: dict[str, str] = {}
        self._workers = [_Worker(place, start(place), Attempts(supervision.restarts)) for place in placements]

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """End the actors, which frees their places for others."""
        closing = [worker.actor.send("close", (), {}) for worker in self._workers if not worker.calls]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
        for worker in self._workers:
            worker.actor.end()
            for call in worker.calls:
                call.stored = None
        self._workers = []

    @property
    def placements(self) -> list[Placement]:
        return [worker.placement for worker in self._workers]

    @property
    def nodes(self) -> list[str]:
        return [worker.placement.node for worker in self._workers]

    def submit(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> Call[R]:
        """Call the actor with the least to do."""
        return self._send(self._least_busy(), Call(method.__name__, arguments, named, movable=True))

    def submit_to(
        self, index: int, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs
    ) -> Call[R]:
        return self._send(self._workers[index], Call(method.__name__, arguments, named))

    def submit_storing(
        self,
        begin: Callable[[A, T], None],
        finish: Callable[[A], tuple[R, Any]],
        argument: T,
        node: str | None = None,
    ) -> Call[R]:
        """Have an actor, on `node` if possible, work ahead. Its second result is the call's `stored`."""
        call: Call[R] = Call(finish.__name__, (argument,), beginning=begin.__name__, movable=True)
        return self._send(self._least_busy(node), call)

    def on_each(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> list[Call[R]]:
        return [self.submit_to(index, method, *arguments, **named) for index in range(len(self))]

    def on_every_start(self, check: Callable[[A], str | None]) -> list[Call[str | None]]:
        """Check each actor now, and each replacement before its other calls.

        An error ends whatever wait it meets. Text that the check returns is shown as a warning.
        """
        self._openings.append(check.__name__)
        return self.on_each(check)

    def finding(self, check: Callable[[A], str | None]) -> str | None:
        """Wait for a check of `on_every_start`, and return the first text that it has returned on any actor."""
        while any(call.method == check.__name__ for worker in self._workers for call in worker.calls):
            self.wait()
        return self._findings.get(check.__name__)

    def result(self, call: Call[R]) -> R:
        while not call.done:
            self.wait()
        return call.result

    def results(self, calls: Iterator[Call[R]]) -> Iterator[R]:
        """Yield results in order. The iterator makes the calls, and is asked for few at a time."""
        under_way: deque[Call[R]] = deque()
        for call in calls:
            under_way.append(call)
            if len(under_way) >= 2 * len(self):
                yield self.result(under_way.popleft())
        for call in under_way:
            yield self.result(call)

    def idle_share(self) -> float:
        return sum(not worker.calls for worker in self._workers) / len(self)

    def wait(self, others: Iterable[Future[Any]] = (), seconds: float = POLL_SECONDS) -> None:
        """Return when a call or one of the `others` ends, or after a short while."""
        self._supervision.check()
        self._supervision.check_places(self.placements)
        busy = [worker for worker in self._workers if worker.calls]
        wait([*(worker.answer for worker in busy), *others], seconds, FIRST_COMPLETED)
        for worker in self._workers:
            if worker.calls and worker.answer.done():
                self._collect(worker)
            elif time.monotonic() - worker.felt > PULSE_SECONDS:
                self._feel_pulse(worker)

    def _feel_pulse(self, worker: _Worker) -> None:
        """Replace an actor whose engine has died, busy or not, and one whose call makes no progress."""
        worker.felt = time.monotonic()
        timeout = self._supervision.timeout
        allowed = timeout if worker.has_answered else max(timeout, START_SECONDS)
        cause = worker.actor.pulse.last_words()
        beat = worker.actor.pulse.latest_beat()
        if cause is not None:
            self._replace(worker, failure(cause, worker.actor, WHO, MEMORY_CURE))
        elif beat != worker.beat:
            worker.beat = beat
            worker.since = worker.felt
        elif worker.calls and worker.felt - worker.since > allowed:
            self._replace(worker, Fault(f"{WHO} made no progress within cluster.timeout={timeout:g} seconds"))

    def _least_busy(self, node: str | None = None) -> _Worker:
        def rank(worker: _Worker) -> tuple[bool, bool, int]:
            is_elsewhere = node is not None and worker.placement.node != node
            return worker.is_restarting, is_elsewhere, len(worker.calls)

        return min(self._workers, key=rank)

    def _send(self, worker: _Worker, call: Call[R]) -> Call[R]:
        call.node = worker.placement.node
        call.has_begun = False
        worker.calls.append(call)
        if len(worker.calls) == 1:
            self._make_oldest(worker)
        else:
            self._begin(worker, islice(worker.calls, 1, None))
        return call

    def _begin(self, worker: _Worker, calls: Iterable[Call[Any]]) -> None:
        """Let the actor start on the calls that can work ahead, up to the first plain call, which must run alone."""
        for call in calls:
            if call.beginning is None:
                return
            if not call.has_begun:
                call.has_begun = True
                worker.actor.send(call.beginning, call.arguments, call.named)  # a failure shows in the call itself

    def _make_oldest(self, worker: _Worker) -> None:
        call = worker.calls[0]
        if call.beginning is None:
            answer = worker.actor.send(call.method, call.arguments, call.named)
            self._begin(worker, islice(worker.calls, 1, None))
        else:
            self._begin(worker, worker.calls)
            answer, call.stored = worker.actor.send_storing(call.method)
        worker.answer = answer.future()
        worker.since = time.monotonic()

    def _collect(self, worker: _Worker) -> None:
        call = worker.calls[0]
        try:
            call.result = worker.answer.result()
        except RayError as error:
            self._replace(worker, describe(error, worker.actor, WHO, MEMORY_CURE, worker.attempts.restarting))
            return
        call.done = worker.has_answered = True
        worker.calls.popleft()
        if [call.method] == self._openings[-1:]:
            worker.is_restarting = False
        if worker.calls:
            self._make_oldest(worker)
        if call.method not in self._openings:
            worker.attempts.succeeded()
        elif call.result and call.method not in self._findings:
            self._findings[call.method] = call.result
            self._supervision.warn(call.result)

    def _replace(self, worker: _Worker, fault: Fault) -> None:
        """Start another actor in its place. Meanwhile the living ones take its work."""
        worker.actor.end()
        calls = worker.calls
        if not stop_requested.is_set():  # the signal may have ended it, and giving up now would cost the checkpoint
            worker.attempts.failed(fault)
            if calls:  # one that ends every actor that it is given to would otherwise wander among them for ever
                calls[0].attempts = calls[0].attempts or Attempts(self._supervision.restarts)
                calls[0].attempts.failed(fault)
            self._supervision.warn(f"Restarting an actor: {fault}.")
        worker.actor = self._start(worker.placement)
        worker.calls = deque()
        worker.has_answered = False
        worker.is_restarting = bool(self._openings)
        for check in self._openings:
            self._send(worker, next((call for call in calls if call.method == check), Call(check)))
        for call in calls:
            if call.method not in self._openings:
                self._send(self._least_busy() if call.movable else worker, call)
