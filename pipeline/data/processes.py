"""A pool of processes that leaves Ctrl-C to its parent, and ends with the parent's work."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

R = TypeVar("R")


class Processes(ProcessPoolExecutor):
    def submit(self, function: Callable[..., R], /, *arguments: Any, **named: Any) -> Future[R]:
        with _undisturbed():  # this is where a process starts
            return super().submit(function, *arguments, **named)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for process in list(self._processes.values()):
                process.kill()
        self.shutdown()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off signals, so that no process is left half started. One that starts meanwhile never hears Ctrl-C."""
    arrived: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda got, frame: arrived.append(got)) for number in signals}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # which a child inherits
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        for number, handler in before.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
