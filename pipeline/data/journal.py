"""The answers that `regenerate` has so far, kept so that a kill loses none and a rerun repeats none.

The first line holds the settings, and the commits of what came from the Hub. Each further line is a key, a colon and
the record's CRC-32, a space, and the record.
"""

import json
import os
import re
import zlib
from collections.abc import Collection, KeysView
from pathlib import Path
from typing import Any

from pipeline.errors import require
from pipeline.files import object_in, replacing
from pipeline.hub import pinned_commits

FORMAT_VERSION = 2
# The names of the fingerprints among its settings.
TARGET = "target.path"
TOKENIZER = "the tokenizer or data.template_options"


def line_for(key: bytes, text: bytes) -> bytes:
    return b"%s:%08x %s" % (key, zlib.crc32(text), text)


def header_of(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        return object_in(file.readline())


class Journal:
    def __init__(self, path: Path, identity: dict[str, Any], date: str | None = None) -> None:
        """Nothing is written before the first answer."""
        self.path = path
        self.date = date  # of the first answers, for chat templates that write it
        self.damaged_lines = 0  # their records count as unanswered
        self._offsets: dict[str, int] = {}
        self._identity = identity
        header = self._read() if path.exists() else {}
        if not self._offsets:
            return
        require(
            isinstance(header.get("format"), int) and isinstance(header.get("identity"), dict),
            f"The first line of {path} is damaged, so nothing says which settings its answers were made with. "
            "Restore the file, or choose another output_dir.",
        )
        require(header["format"] <= FORMAT_VERSION, f"{path} was written by a newer blockdraft. Upgrade to go on.")
        if re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])-[0-3]\d", str(header.get("date"))):
            self.date = header["date"]
        for name, value in identity.items():
            require(
                header["identity"].get(name) == value,
                f"{path.parent} holds answers that were made before {name} changed. "
                "Change it back to go on, or choose another output_dir.",
            )

    @property
    def keys(self) -> KeysView[str]:
        return self._offsets.keys()

    def __getitem__(self, key: str) -> dict[str, Any]:
        return json.loads(self._line(key).partition(b" ")[2])

    def add(self, records: dict[str, dict[str, Any]]) -> None:
        if not self._offsets:
            header = {"format": FORMAT_VERSION, "identity": self._identity, "date": self.date}
            with replacing(self.path) as first:
                first.write_text(json.dumps({**header, "commits": pinned_commits()}) + "\n")
        with self.path.open("ab") as file:
            for key, record in records.items():
                self._offsets[key] = file.tell()
                file.write(line_for(key.encode(), json.dumps(record).encode() + b"\n"))
            file.flush()
            os.fsync(file.fileno())

    def keep_only(self, keys: Collection[str]) -> None:
        """Forget all other records, and damaged lines."""
        offsets = {}
        with replacing(self.path) as partial, partial.open("wb") as new, self.path.open("rb") as old:
            new.write(old.readline())
            for key in self._offsets:
                if key in keys:
                    offsets[key] = new.tell()
                    new.write(self._line(key))
        self._offsets = offsets

    def _line(self, key: str) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self._offsets[key])
            return file.readline()

    def _read(self) -> dict[str, Any]:
        """Note where each whole record lies, and return the first line."""
        with self.path.open("r+b") as file:
            header = object_in(file.readline())
            offset = file.tell()
            for line in file:
                if not line.endswith(b"\n"):
                    file.truncate(offset)  # a kill cut it short
                    break
                label, _, text = line.partition(b" ")
                key = label.partition(b":")[0]
                if line == line_for(key, text):
                    self._offsets[key.decode(errors="replace")] = offset
                else:
                    self.damaged_lines += 1
                offset += len(line)
        return header
