"""What an actor tells the driver in the middle of a call: that its work moves on, or why it is about to end.

It goes through Ray's key-value store, which needs neither a free actor nor shared storage.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import psutil

from actors.runtime.killing import kill_children

BEAT_SECONDS = 0.5
LOADED_BYTES = 2**18  # between two looks. Idle processes stay far below it.


@dataclass
class Pulse:
    """One actor's reports of progress. Without a key, as outside a cluster, they go nowhere."""

    key: str | None = None
    _last_beat: float = 0.0

    def beat(self) -> None:
        now = time.monotonic()
        if self.key is not None and now - self._last_beat > BEAT_SECONDS:
            self._last_beat = now
            _store()._internal_kv_put(f"{self.key}/beat", str(now))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Beat while this process or one under it fills its memory, reads from a disk or writes.

        Their processor time would not do, as a process that waits for NCCL or for requests spins.
        """
        done = threading.Event()

        def watch() -> None:
            most: dict[int, int] = {}
            while not done.wait(2 * BEAT_SECONDS):
                for process, size in _bytes_moved().items():
                    if size > most.get(process, 0) + LOADED_BYTES:
                        self.beat()
                    most[process] = max(size, most.get(process, 0))

        self.beat()
        threading.Thread(target=watch, name="blockdraft-loading", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def end_actor(self, cause: str) -> NoReturn:
        """End this process and those under it, whatever its other threads wait for."""
        try:
            if self.key is not None:
                _store()._internal_kv_put(f"{self.key}/end", cause)
            kill_children()
        finally:
            os._exit(1)

    def latest_beat(self) -> bytes | None:
        return _store()._internal_kv_get(f"{self.key}/beat")

    def last_words(self) -> str | None:
        words = _store()._internal_kv_get(f"{self.key}/end")
        return words and words.decode()

    def forget(self) -> None:
        _store()._internal_kv_del(f"{self.key}/", del_by_prefix=True)


def _store() -> Any:
    from ray.experimental import internal_kv  # late: engines also run where Ray is not installed

    return internal_kv


def _bytes_moved() -> dict[int, int]:
    sizes = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            sizes[process.pid] = process.memory_info().rss
            counters = process.io_counters()
            sizes[process.pid] += counters.read_bytes + counters.write_chars
    return sizes
