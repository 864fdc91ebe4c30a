"""End a command on Ctrl-C or SIGTERM, whatever it is doing: with "Stopped.", status 130 and no process left."""

import os
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from actors.runtime.killing import kill_children

SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOPPED = 130
CLEAN_UP_SECONDS = 10
RETRY_SECONDS = 0.05

stop_requested = threading.Event()  # from then on, a lost process or an error is an echo of the signal
scratch_folders: set[Path] = set()


def end_this_process(status: int) -> NoReturn:
    """End with its children and its scratch folders, whatever its threads wait for."""
    psutil.wait_procs(kill_children(), timeout=1)
    for folder in list(scratch_folders):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


def stop_at_once(*signal_and_frame: object) -> NoReturn:
    with suppress(OSError):
        os.write(2, b"Stopped.\n")
    end_this_process(STOPPED)


def stop_at_once_on_signals() -> None:
    """For the seconds of imports before a command begins, when there is nothing to clean up."""
    for number in SIGNALS:
        signal.signal(number, stop_at_once)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    signals = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first signal. Stop at once at a second Ctrl-C, or if cleaning up takes long."""
    signalled = threading.Event()
    raised = threading.Event()
    left = threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signalled.is_set():
            stop_at_once()
        if not signalled.is_set():
            stop_requested.set()
            signalled.set()
        if not (raised.is_set() or _is_importing(frame)):
            raised.set()
            raise KeyboardInterrupt

    def insist() -> None:
        signalled.wait()
        deadline = time.monotonic() + CLEAN_UP_SECONDS
        while not left.wait(RETRY_SECONDS):
            if time.monotonic() > deadline:
                stop_at_once()
            if not raised.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

    stop_requested.clear()
    thread = threading.Thread(target=insist, name="blockdraft-interrupts", daemon=True)
    thread.start()
    with handling_signals(interrupt):
        try:
            yield
        finally:
            for event in (raised, left, signalled):
                event.set()
            thread.join()


def _is_importing(frame: FrameType | None) -> bool:
    """Tell whether an import is under way. An exception in a native module's import can abort the process."""
    return frame is not None and any(
        "<frozen importlib" in one.f_code.co_filename for one, _ in traceback.walk_stack(frame)
    )
