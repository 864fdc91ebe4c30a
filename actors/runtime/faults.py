"""Tell what a user must put right from what a restart may cure."""

import re

from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError

from pipeline.errors import StartFailed, UserError, first_line

OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|can't allocate memory|\bMemoryError")


class Fault(Exception):
    """A process died, hung or raised."""


def describe(error: RayError, who: str, memory_cure: str, logged: str | None, restarting: bool = False) -> Fault:
    """Return the fault that an actor's error amounts to, or raise UserError where trying again cannot help.

    `logged` is the first cause in the actor's log. An engine that dies takes its actor with it, and leaves only that.
    """
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, StartFailed) and restarting:  # the dead engine may still hold its memory or its port
        return Fault(str(cause).rstrip("."))
    if isinstance(cause, UserError):
        raise UserError(str(cause)) from None
    text = f"{type(cause).__name__}: {first_line(cause).rstrip('.')}"
    if isinstance(cause, ActorDiedError) and logged:
        text = logged
    if isinstance(cause, OutOfMemoryError) or OUT_OF_MEMORY.search(text):
        raise UserError(f"{who.capitalize()} ran out of memory ({text}). {memory_cure}") from error
    fault = Fault(f"{who} failed with {text}")
    fault.__cause__ = error
    return fault


class Attempts:
    """Counts faults since the work last moved on, and gives up with the first of them."""

    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._faults: list[Fault] = []

    def failed(self, fault: Fault) -> None:
        self._faults.append(fault)
        if len(self._faults) > self._restarts:
            raise UserError(
                f"Gave up after {len(self._faults)} faults in a row (cluster.max_restarts={self._restarts}). "
                f"The first: {self._faults[0]}. Remove that cause and run the same command again."
            ) from self._faults[0]

    @property
    def restarting(self) -> bool:
        return bool(self._faults)

    def succeeded(self) -> None:
        self._faults.clear()
