"""The time that a run has taken, over all the jobs that worked on it."""

import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from jobs.folders.outputs import CLOCK, has_begun
from pipeline.files import write_json

SAVE_SECONDS = 15  # the most that a kill loses


@dataclass(frozen=True)
class WholeTime:
    """The fields are the keys of `whole_time` in a run's summary.json."""

    seconds: float = 0.0
    jobs: int = 0
    is_complete: bool = True  # unless the folder had work in it that no clock saw


class Clock:
    """Counts from when it is created, and writes nothing to the folder until `keep` is called."""

    def __init__(self, folder: Path) -> None:
        self._began = time.monotonic()
        self._file = folder / CLOCK
        self._stopped = threading.Event()
        self._keeper = threading.Thread(target=self._save_until_stopped, name="blockdraft-clock", daemon=True)
        try:
            self._earlier = TypeAdapter(WholeTime).validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            self._earlier = WholeTime(is_complete=not (has_begun(folder) or (folder / "metrics.jsonl").exists()))

    def read(self) -> WholeTime:
        earlier = self._earlier
        return replace(earlier, seconds=earlier.seconds + time.monotonic() - self._began, jobs=earlier.jobs + 1)

    def keep(self) -> None:
        if self._keeper.ident is None:
            self._save()
            self._keeper.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._keeper.is_alive():
            self._keeper.join()
            self._save()

    def _save_until_stopped(self) -> None:
        while not self._stopped.wait(SAVE_SECONDS):
            self._save()

    def _save(self) -> None:
        with suppress(OSError):  # the job's own writes tell of a full disk
            write_json(self._file, asdict(self.read()))
