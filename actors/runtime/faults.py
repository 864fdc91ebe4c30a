"""Tell what a user must put right from what a restart may cure."""

import re
from typing import Any

from ray.exceptions import RayError, RayTaskError

from actors.runtime.actor import Actor
from pipeline.errors import StartFailed, UserError

OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|can't allocate memory|\bMemoryError")


class Fault(Exception):
    """A process died, hung or raised."""


def describe(error: RayError, actor: Actor[Any], who: str, memory_cure: str, restarting: bool = False) -> Fault:
    """Return the fault that an actor's error amounts to, or raise UserError where trying again cannot help."""
    raised = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(raised, StartFailed) and restarting:  # the dead engine may still hold its memory or its port
        return Fault(str(raised).rstrip("."))
    if isinstance(raised, UserError):
        raise UserError(str(raised)) from None
    fault = failure(actor.cause_of(error), actor, who, memory_cure)
    fault.__cause__ = error
    return fault


def failure(cause: str, actor: Actor[Any], who: str, memory_cure: str) -> Fault:
    if OUT_OF_MEMORY.search(cause):
        raise UserError(f"{who.capitalize()} ran out of memory ({cause}). {memory_cure}")
    return Fault(f"{who} failed: {cause}" + (f". Its log is {actor.log.file}" if actor.log.file else ""))


class Attempts:
    """Counts faults since the work last moved on, and gives up with the first of them."""

    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._faults: list[Fault] = []

    def failed(self, fault: Fault) -> None:
        self._faults.append(fault)
        if len(self._faults) > self._restarts:
            count = len(self._faults)
            raise UserError(
                f"Gave up after {count} failure{'s in a row' * (count > 1)} (cluster.max_restarts={self._restarts}). "
                f"The first: {self._faults[0]}. Remove that cause and run the same command again."
            ) from self._faults[0]

    @property
    def restarting(self) -> bool:
        return bool(self._faults)

    def succeeded(self) -> None:
        self._faults.clear()
