"""Tell what a user must put right from what a restart may cure."""

import re
from pathlib import Path

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError

from pipeline.errors import UserError, first_line

CLEAN_UP_NOISE = "FileNotFoundError: [Errno 2] No such file or directory"  # of semaphores that are already unlinked
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|can't allocate memory|\bMemoryError")


class Fault(Exception):
    """A process died, hung or raised."""


def _last_words(error: BaseException) -> str:
    """An engine that fails takes its actor with it, and the cause is then only in the actor's log."""
    process = re.search(r"pid: (\d+)", str(error)) if isinstance(error, ActorDiedError) else None
    if process is None:
        return ""
    for log in Path(ray._private.worker._global_node.get_logs_dir_path()).glob(f"worker-*-{process[1]}.err"):
        raised = re.findall(r"^[\w.]*(?:Error|Exception): .*", log.read_text(errors="replace"), re.MULTILINE)
        if raised := [line for line in raised if line != CLEAN_UP_NOISE]:
            return f" (its log ends with {raised[-1][:300]})"
    return ""


def describe(error: RayError, who: str, memory_cure: str) -> Fault:
    """The fault that an actor's error amounts to. Raises UserError where trying again cannot help."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, UserError):
        raise UserError(str(cause)) from None
    text = f"{type(cause).__name__}: {first_line(cause).rstrip('.')}{_last_words(cause)}"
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

    def succeeded(self) -> None:
        self._faults.clear()
