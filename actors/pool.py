"""A pool of capture actors. One that dies or hangs is replaced, and its calls are made again."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from actors.faults import Attempts, Fault, describe
from actors.placement import Seat

POLL_SECONDS = 0.1
MEMORY_CURE = "Lower train.row_tokens, data.max_length or decode.batch_size, or raise target.tensor_parallel."


@dataclass(frozen=True)
class Supervision:
    timeout: float  # for any one call
    restarts: int
    warn: Callable[[str], None]
    check: Callable[[], None] = lambda: None  # runs all through every wait, and may raise to end it


@dataclass
class Call:
    method: str
    arguments: tuple[Any, ...]
    returns: int = 1  # the first value is fetched; others stay in the store
    refs: list[Any] = field(default_factory=list)
    done: bool = False
    result: Any = None


@dataclass
class _Worker:
    seat: Seat
    attempts: Attempts
    actor: Any = None
    calls: deque[Call] = field(default_factory=deque)
    since: float = 0.0  # when its oldest call became the oldest
    log_offset: int = 0  # where the present actor's output begins


class Pool:
    def __init__(self, seats: list[Seat], supervision: Supervision, actor_class: type, *arguments: object) -> None:
        self._supervision, self._actor_class, self._arguments = supervision, actor_class, arguments
        self._opening: str | None = None
        self._workers = [_Worker(seat, Attempts(supervision.restarts)) for seat in seats]
        for worker in self._workers:
            worker.log_offset = worker.seat.log_size()
            worker.actor = worker.seat.start(actor_class, *arguments)

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *error: object) -> None:
        idle = [worker.actor.close.remote() for worker in self._workers if not worker.calls]
        if idle:
            ray.wait(idle, num_returns=len(idle), timeout=30)
        for worker in self._workers:
            ray.kill(worker.actor)
            for call in worker.calls:
                call.refs.clear()

    def submit(self, method: str, *arguments: object, returns: int = 1) -> Call:
        """To the actor with the least to do."""
        return self._send(min(self._workers, key=lambda worker: len(worker.calls)), Call(method, arguments, returns))

    def on_each(self, method: str, *arguments: object) -> list[Call]:
        return [self._send(worker, Call(method, arguments)) for worker in self._workers]

    def on_every_start(self, method: str) -> list[Call]:
        """Call each actor now, and each replacement before its other calls. An error ends whatever wait it meets."""
        self._opening = method
        return self.on_each(method)

    def result(self, call: Call) -> Any:
        while not call.done:
            self.wait()
        return call.result

    def map(self, method: str, argument_lists: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Results in order, with few calls under way at a time."""
        calls: deque[Call] = deque()
        for arguments in argument_lists:
            calls.append(self.submit(method, *arguments))
            if len(calls) >= 2 * len(self):
                yield self.result(calls.popleft())
        yield from map(self.result, calls)

    def idle_share(self) -> float:
        return sum(not worker.calls for worker in self._workers) / len(self)

    def wait(self, others: Iterable[Any] = (), seconds: float = POLL_SECONDS) -> None:
        """Return when a call or one of the `others` ends, or after a short while."""
        self._supervision.check()
        refs = [*(worker.calls[0].refs[0] for worker in self._workers if worker.calls), *others]
        if refs:
            ray.wait(refs, timeout=seconds, fetch_local=False)
        for worker in self._workers:
            self._collect(worker)

    def _send(self, worker: _Worker, call: Call) -> Call:
        refs = getattr(worker.actor, call.method).options(num_returns=call.returns).remote(*call.arguments)
        call.refs = refs if call.returns > 1 else [refs]
        worker.since = worker.since if worker.calls else time.monotonic()
        worker.calls.append(call)
        return call

    def _collect(self, worker: _Worker) -> None:
        timeout, who = self._supervision.timeout, "an actor running the target"
        while worker.calls and ray.wait(worker.calls[0].refs[:1], timeout=0, fetch_local=False)[0]:
            try:
                worker.calls[0].result = ray.get(worker.calls[0].refs[0], timeout=timeout)
            except RayError as error:
                logged = worker.seat.first_cause(worker.log_offset)
                self._replace(worker, describe(error, who, MEMORY_CURE, logged, worker.attempts.restarting))
                return
            call = worker.calls.popleft()
            call.done, worker.since = True, time.monotonic()
            if call.method != self._opening:
                worker.attempts.succeeded()
        if worker.calls and time.monotonic() - worker.since > timeout:
            self._replace(worker, Fault(f"{who} gave no answer within cluster.timeout={timeout:g} seconds"))

    def _replace(self, worker: _Worker, fault: Fault) -> None:
        ray.kill(worker.actor)
        worker.attempts.failed(fault)
        self._supervision.warn(f"Restarting an actor: {fault}.")
        worker.log_offset = worker.seat.log_size()
        worker.actor = worker.seat.start(self._actor_class, *self._arguments)
        calls, worker.calls = worker.calls, deque()
        if self._opening and calls[0].method != self._opening:
            calls.appendleft(Call(self._opening, ()))
        for call in calls:
            self._send(worker, call)
