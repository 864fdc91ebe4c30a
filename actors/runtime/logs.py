"""Each actor's output, in a file of its own, and the cause of a failure as such a file tells it."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import joined_lines
from pipeline.files import USUAL_FILE, mode_for

# What leads up to a cause: a Python traceback, a C++ exception that ends the process, or a crash of Python itself.
BEFORE_CAUSE = r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+|  what\(\): +|(?=Fatal Python error: )"
# A cause takes one line, except that torch puts NCCL's own words on later ones.
RAISED = re.compile(rf"(?:{BEFORE_CAUSE})(\S.*(?:\nnccl\w+:.*)?(?:\nLast error:\n.*)?)")
# What an engine prints as it goes down, about semaphores that are already unlinked.
CLEAN_UP_NOISE = "FileNotFoundError: [Errno 2] No such file or directory"
# What vLLM's processes and torch's ranks put before each line.
LINE_PREFIX = re.compile(
    r"^(\x1b\[[\d;]*m)?\([\w ]+ pid=\d+\)(\x1b\[[\d;]*m)? (ERROR [\d: -]+\[[^\]]*\] )?|^\[rank\d+\]: ",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Log:
    """One actor's log. Without a file, its output is left to Ray."""

    file: Path | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)
    mode: int = USUAL_FILE  # chosen by the driver, for the actor's node

    @classmethod
    def new(cls, folder: Path, name: str, secrets: tuple[str, ...]) -> "Log":
        """Choose a file that is not there yet: NAME.log, or else NAME.2.log and so on."""
        file = folder / f"{name}.log"
        number = 1
        while os.path.lexists(file):
            number += 1
            file = folder / f"{name}.{number}.log"
        return cls(file, secrets, mode_for(file))

    def take_output(self) -> None:
        """Send all that this process and its future children print to the end of the file."""
        if self.file is None:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.touch(self.mode)
        sys.stdout.flush()
        sys.stderr.flush()
        with self.file.open("ab") as opened:
            os.dup2(opened.fileno(), 1)
            os.dup2(opened.fileno(), 2)

    def add(self, text: str) -> None:
        if self.file is not None and self.file.is_file():
            with self.file.open("a", encoding="utf-8", errors="replace") as opened:
                opened.write(text + "\n")

    def size(self) -> int:
        return self.file.stat().st_size if self.file and self.file.is_file() else 0

    def first_cause(self, offset: int) -> str | None:
        """Return the error that ends the first traceback after `offset`. Later ones are usually its consequences."""
        if self.file is None or not self.size():
            return None
        text = self.file.read_bytes()[offset:].decode(errors="replace")
        causes = [line for line in RAISED.findall(LINE_PREFIX.sub("", text)) if line != CLEAN_UP_NOISE]
        return joined_lines(causes[0]) if causes else None

    def hide_secrets(self) -> None:
        """Overwrite secrets in the file, since engines print their arguments. A pipe could lose a crash's output."""
        if self.file is None or not self.size():
            return
        with self.file.open("r+b") as opened:
            content = opened.read()
            for secret in self.secrets:
                for match in re.finditer(re.escape(secret.encode(errors="replace")), content):
                    opened.seek(match.start())
                    opened.write(b"*" * len(match[0]))
