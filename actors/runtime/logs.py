"""Each actor's output, in a file of its own, and the cause of a failure as such a file tells it."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

# The line that ends a traceback: the first one after its header that is not indented.
RAISED = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+(\S.*)")
# What an engine prints as it goes down, about semaphores that are already unlinked.
CLEAN_UP_NOISE = "FileNotFoundError: [Errno 2] No such file or directory"
# What vLLM's processes put before each line.
LINE_PREFIX = re.compile(
    r"^(\x1b\[[\d;]*m)?\([\w ]+ pid=\d+\)(\x1b\[[\d;]*m)? (ERROR [\d: -]+\[[^\]]*\] )?", re.MULTILINE
)
LONGEST_CAUSE = 400


@dataclass(frozen=True)
class Log:
    """One actor's log. Without a file, its output is left to Ray."""

    file: Path | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def new(cls, folder: Path, name: str, secrets: tuple[str, ...]) -> "Log":
        """Choose a file that is not there yet: NAME.log, or else NAME.2.log and so on."""
        file = folder / f"{name}.log"
        number = 1
        while os.path.lexists(file):
            number += 1
            file = folder / f"{name}.{number}.log"
        return cls(file, secrets)

    def take_output(self) -> None:
        """Send all that this process and its future children print to the end of the file."""
        if self.file is None:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout.flush()
        sys.stderr.flush()
        with self.file.open("ab") as opened:
            os.dup2(opened.fileno(), 1)
            os.dup2(opened.fileno(), 2)

    def size(self) -> int:
        return self.file.stat().st_size if self.file and self.file.is_file() else 0

    def first_cause(self, offset: int) -> str | None:
        """Return the error that ends the first traceback after `offset`. Later ones are usually its consequences."""
        if self.file is None or not self.size():
            return None
        text = self.file.read_bytes()[offset:].decode(errors="replace")
        causes = [line for line in RAISED.findall(LINE_PREFIX.sub("", text)) if line != CLEAN_UP_NOISE]
        return causes[0][:LONGEST_CAUSE].rstrip(".") if causes else None

    def hide_secrets(self) -> None:
        """Overwrite them in place: engines print their arguments. A filter in between would lose a crash's words."""
        if self.file is None or not self.size():
            return
        with self.file.open("r+b") as opened:
            content = opened.read()
            for secret in self.secrets:
                for match in re.finditer(re.escape(secret.encode(errors="replace")), content):
                    opened.seek(match.start())
                    opened.write(b"*" * len(match[0]))
