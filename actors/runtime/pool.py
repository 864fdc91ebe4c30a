"""Actors that each hold the target. One that dies or hangs is replaced, and its calls are made again."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import ray
from ray.exceptions import RayError

from actors.runtime.actor import Actor, Ref
from actors.runtime.faults import Attempts, Fault, describe
from actors.runtime.placement import Placement

POLL_SECONDS = 0.1
CLOSE_SECONDS = 30
WHO = "an actor running the target"
MEMORY_CURE = "Lower train.row_tokens, data.max_length or decode.batch_size, or raise target.tensor_parallel."

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Supervision:
    timeout: float  # for any one call
    restarts: int
    warn: Callable[[str], None]
    check: Callable[[], None] = lambda: None  # runs all through every wait, and may raise to end it


@dataclass
class Call(Generic[R]):
    method: str
    arguments: tuple[Any, ...] = ()
    named: dict[str, Any] = field(default_factory=dict)
    returns: int = 1  # the first value is fetched; a second stays in the store
    refs: list[Ref] = field(default_factory=list)
    done: bool = False
    result: R = field(init=False, repr=False, compare=False)


@dataclass
class _Worker:
    placement: Placement
    actor: Actor[Any]
    attempts: Attempts
    calls: deque[Call[Any]] = field(default_factory=deque)
    since: float = 0.0  # when its oldest call became the oldest


class Pool(Generic[A]):
    """Its actors have a method `close`, which is called before they end."""

    def __init__(
        self, placements: list[Placement], supervision: Supervision, start: Callable[[Placement], Actor[A]]
    ) -> None:
        self._supervision = supervision
        self._start = start
        self._opening: str | None = None
        self._workers = [_Worker(place, start(place), Attempts(supervision.restarts)) for place in placements]

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        closing = [worker.actor.send("close", (), {})[0] for worker in self._workers if not worker.calls]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
        for worker in self._workers:
            worker.actor.end()
            for call in worker.calls:
                call.refs.clear()

    def submit(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> Call[R]:
        """Call the actor with the least to do."""
        return self._send(self._least_busy(), Call(method.__name__, arguments, named))

    def submit_storing(
        self, method: Callable[Concatenate[A, P], tuple[R, Any]], *arguments: P.args, **named: P.kwargs
    ) -> Call[R]:
        """Likewise, for a method whose second result stays in the store, as the last of the call's `refs`."""
        return self._send(self._least_busy(), Call(method.__name__, arguments, named, returns=2))

    def on_each(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> list[Call[R]]:
        return [self._send(worker, Call(method.__name__, arguments, named)) for worker in self._workers]

    def on_every_start(self, check: Callable[[A], str | None]) -> None:
        """Check each actor now, and each replacement before its other calls.

        An error ends whatever wait it meets. Text that the check returns is shown as a warning.
        """
        self._opening = check.__name__
        self.on_each(check)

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

    def wait(self, others: Iterable[Ref] = (), seconds: float = POLL_SECONDS) -> None:
        """Return when a call or one of the `others` ends, or after a short while."""
        self._supervision.check()
        refs = [*(worker.calls[0].refs[0] for worker in self._workers if worker.calls), *others]
        if refs:
            ray.wait(refs, timeout=seconds, fetch_local=False)
        for worker in self._workers:
            self._collect(worker)

    def _least_busy(self) -> _Worker:
        return min(self._workers, key=lambda worker: len(worker.calls))

    def _send(self, worker: _Worker, call: Call[R]) -> Call[R]:
        call.refs = worker.actor.send(call.method, call.arguments, call.named, call.returns)
        if not worker.calls:
            worker.since = time.monotonic()
        worker.calls.append(call)
        return call

    def _collect(self, worker: _Worker) -> None:
        timeout = self._supervision.timeout
        while worker.calls and _is_ready(worker.calls[0]):
            call = worker.calls[0]
            try:
                call.result = ray.get(call.refs[0], timeout=timeout)
            except RayError as error:
                fault = describe(error, WHO, MEMORY_CURE, worker.actor.logged_cause(), worker.attempts.restarting)
                self._replace(worker, fault)
                return
            call.done = True
            worker.calls.popleft()
            worker.since = time.monotonic()
            if call.method != self._opening:
                worker.attempts.succeeded()
            elif call.result and worker is self._workers[0]:
                self._supervision.warn(call.result)
        if worker.calls and time.monotonic() - worker.since > timeout:
            self._replace(worker, Fault(f"{WHO} gave no answer within cluster.timeout={timeout:g} seconds"))

    def _replace(self, worker: _Worker, fault: Fault) -> None:
        worker.actor.end()
        worker.attempts.failed(fault)
        self._supervision.warn(f"Restarting an actor: {fault}.")
        worker.actor = self._start(worker.placement)
        calls = worker.calls
        worker.calls = deque()
        if self._opening and calls[0].method != self._opening:
            calls.appendleft(Call(self._opening))
        for call in calls:
            self._send(worker, call)


def _is_ready(call: Call[Any]) -> bool:
    ready, _ = ray.wait(call.refs[:1], timeout=0, fetch_local=False)
    return bool(ready)
