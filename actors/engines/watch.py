"""Watch a serving engine's processes. Its own calls would wait for ever for one that has died."""

import multiprocessing
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from actors.runtime.hardware import Hardware
from pipeline.errors import UserError, in_one_line

POLL_SECONDS = 0.2
RECENT_SECONDS = 30  # an error that was logged before these did the engine no harm
EXIT_SECONDS = 2  # that a failing process gets to write its cause and end


class Watch:
    """Start it once the engine is up. If the engine fails, the actor ends, with the cause as its last words."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self._name = name
        self._hardware = hardware
        self._processes = multiprocessing.active_children()
        self._log_sizes = deque([hardware.log.size()], maxlen=round(RECENT_SECONDS / POLL_SECONDS))
        self._is_alarmed = False
        self._stopped = threading.Event()
        self._failing = threading.Lock()
        threading.Thread(target=self._watch, name="blockdraft-engine-watch", daemon=True).start()

    def alarm(self, *signal_and_frame: object) -> None:
        """Take the engine's own word that one of its processes has failed."""
        self._is_alarmed = True

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Surround a call to the engine. What it raises is often only the echo of a failure in another process."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # whatever the engine raises
            self._fail(error)

    def stop(self) -> None:
        with self._failing:
            self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            if (self._is_alarmed or self._status() is not None) and not self._stopped.is_set():
                self._fail(None)
            self._log_sizes.append(self._hardware.log.size())

    def _status(self) -> int | None:
        """Return the exit status of a process that has ended."""
        return next((one.exitcode for one in self._processes if one.exitcode is not None), None)

    def _fail(self, error: Exception | None) -> NoReturn:
        with self._failing:
            deadline = time.monotonic() + EXIT_SECONDS
            while self._status() is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            cause = self._hardware.log.first_cause(self._log_sizes[0])
            if error is not None:
                cause = cause or in_one_line(error)
                traceback.print_exception(error)
            status = self._status()
            how = "failed"
            if status is not None:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            self._hardware.pulse.end_actor(f"a process of {self._name} {how}" + (f" ({cause})" if cause else ""))
