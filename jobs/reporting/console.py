"""What the user sees in the terminal. Text from files and models is printed as text, never as markup."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from jobs.config.secrets import scrubbed

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
LOG_SECONDS = 10
SILENT_SECONDS = 20
LOG_WIDTH = 200
_last_said = 0.0


def printable(text: str) -> str:
    """Hide secrets, and escape control characters, which could drive the terminal."""
    text = scrubbed(text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Return "1 line" or "2 lines"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(message: str | Text) -> None:
    global _last_said
    _last_said = time.monotonic()
    console.print(printable(message) if isinstance(message, str) else message)


@contextmanager
def never_silent() -> Iterator[None]:
    """Add a line to a log that has had none for a while, so that a long phase is not taken for a hang."""
    began = time.monotonic()
    done = threading.Event()

    def silence_left() -> float:
        return max(began, _last_said) + SILENT_SECONDS - time.monotonic()

    def watch() -> None:
        while not done.wait(silence_left()):
            if silence_left() <= 0:
                say(f"Still running, after {timedelta(seconds=round(time.monotonic() - began))}.")

    if not console.is_terminal:
        threading.Thread(target=watch, name="blockdraft-still-running", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def show_table(heads: list[str], rows: list[list[str]]) -> None:
    table = Table(*(Column(Text(printable(head)), overflow="fold") for head in heads), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    (console if console.is_terminal else Console(width=LOG_WIDTH)).print(table)


def warn(message: str) -> None:
    errors.print(printable(f"Warning: {message}"), style="yellow")


def complain(message: str) -> None:
    errors.print(printable(message), style="red")


class Bar:
    """A progress bar in a terminal, and a line every few seconds in a log such as `ray job logs`."""

    def __init__(self, total: int, done: int = 0) -> None:
        self._total = total
        self._printed = 0.0
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)  # the pace comes from these, not from start-up
        columns = (BarColumn(bar_width=12), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self._progress = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._progress.add_task("starting", total=total, completed=done)

    def __enter__(self) -> "Bar":
        if console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if console.is_terminal:
            self._progress.stop()

    def update(self, done: int, figures: str, may_quicken: bool = False) -> None:
        now = time.monotonic()
        self._recent.append((now, done))
        then, done_then = self._recent[0]
        description = figures
        if done > done_then:
            left = (now - then) / (done - done_then) * (self._total - done)
            description += f"  {'up to ' if may_quicken else ''}{timedelta(seconds=round(left))} left"
        self._progress.update(self._task, completed=done, description=description)
        if not console.is_terminal and (now - self._printed > LOG_SECONDS or done == self._total):
            say(f"{done}/{self._total}  {description}")
            self._printed = now
