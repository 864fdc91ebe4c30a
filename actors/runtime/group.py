"""Actors that work in step, as ranks. Any failure is a Fault of the whole group."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from ray.exceptions import RayActorError, RayError

from actors.runtime.actor import Actor
from actors.runtime.faults import Fault, describe

POLL_SECONDS = 0.1
ECHO_SECONDS = 2
MEMORY_CURE = "Lower train.row_blocks, train.anchors or train.row_tokens, or set train.activation_checkpointing=true."

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")


def just_wait(running: list[Future[Any]]) -> None:
    wait(running, POLL_SECONDS, FIRST_COMPLETED)


class Group(Generic[A]):
    def __init__(self, actors: list[Actor[A]], timeout: float) -> None:
        # Passes the time while the ranks work. It is given their running calls, and returns soon.
        self.while_waiting: Callable[[list[Future[Any]]], None] = just_wait
        self.timeout = timeout
        self._actors = actors
        self._calls: list[deque[Future[Any]]] = [deque() for _ in actors]
        self._last_progress = time.monotonic()

    def __len__(self) -> int:
        return len(self._actors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for actor in self._actors:
            actor.end()

    @property
    def nodes(self) -> list[str]:
        return [actor.node for actor in self._actors]

    def send(
        self, rank: int, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs
    ) -> Future[R]:
        """Call one rank, without waiting."""
        if not any(self._calls):
            self._last_progress = time.monotonic()
        call = self._actors[rank].call(method, *arguments, **named)
        self._calls[rank].append(call)
        return call

    def on_each(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> list[R]:
        """Call every rank, and wait for all that they have been given."""
        return self.results([self.send(rank, method, *arguments, **named) for rank in range(len(self))])

    def on_first(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> R:
        (result,) = self.results([self.send(0, method, *arguments, **named)])
        return result

    def results(self, calls: list[Future[R]]) -> list[R]:
        self.finish()
        return [call.result() for call in calls]

    def finish(self) -> None:
        running = self.running()
        while running:
            self.while_waiting(running)
            running = self.running()

    def running(self) -> list[Future[Any]]:
        """Return each rank's oldest unfinished call. Raise if any call has failed, or none has ended for too long."""
        for calls in self._calls:
            while calls and calls[0].done():
                if calls[0].exception() is not None:
                    raise self._fault()
                calls.popleft()
                self._last_progress = time.monotonic()
        running = [calls[0] for calls in self._calls if calls]
        if running and time.monotonic() - self._last_progress > self.timeout:
            raise Fault(f"the trainers gave no answer within cluster.timeout={self.timeout:g} seconds")
        return running

    def _fault(self) -> Fault:
        """Blame a rank that has died before one that has raised, which may only have lost its peer."""
        wait([calls[0] for calls in self._calls if calls], ECHO_SECONDS)
        ended = [(rank, call) for rank, calls in enumerate(self._calls) for call in calls if call.done()]
        errors = [(rank, call.exception()) for rank, call in ended if call.exception() is not None]
        rank, error = min(errors, key=lambda failed: not isinstance(failed[1], RayActorError))
        return describe(cast(RayError, error), self._actors[rank], f"trainer {rank}", MEMORY_CURE)

    def idle_share(self) -> float:
        return sum(not calls for calls in self._calls) / len(self)
