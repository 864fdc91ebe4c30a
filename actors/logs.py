"""Each actor's output, in a file of its own, and the cause of a failure as such a file tells it."""

import os
import re
import sys
from pathlib import Path

# The line that ends a traceback: the first one after its header that is not indented.
RAISED = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+(\S.*)")
# What an engine prints as it goes down, about semaphores that are already unlinked.
CLEAN_UP_NOISE = "FileNotFoundError: [Errno 2] No such file or directory"
LONGEST_CAUSE = 400


def write_output_to(file: Path) -> None:
    """Send all that this process and its future children print to the end of `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def own_log() -> Path:
    return Path("/proc/self/fd/2").resolve()


def log_size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def first_cause(file: Path, offset: int) -> str | None:
    """Return the error that ends the first traceback after `offset`. Later ones are usually its consequences."""
    if not file.is_file():
        return None
    text = file.read_bytes()[offset:].decode(errors="replace")
    causes = [line for line in RAISED.findall(text) if line != CLEAN_UP_NOISE]
    return causes[0][:LONGEST_CAUSE].rstrip(".") if causes else None
