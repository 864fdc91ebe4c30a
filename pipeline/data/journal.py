"""The answers that `regenerate` has so far, kept so that a kill loses none and a rerun repeats none.

The first line holds the settings. Each further line is a key, a space and a row.
"""

import json
import os
from pathlib import Path
from typing import Any

from pipeline.errors import require
from pipeline.files import replacing

FORMAT_VERSION = 1


class Journal:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self._offsets: dict[str, int] = {}
        stored = self._read() if path.exists() else {}
        if not self._offsets:
            with replacing(path) as file:
                file.write_text(json.dumps({"format": FORMAT_VERSION, "identity": identity}) + "\n")
            return
        require(stored["format"] <= FORMAT_VERSION, f"{path} was written by a newer blockdraft. Upgrade to go on.")
        for name, value in identity.items():
            require(
                stored["identity"].get(name) == value,
                f"{path.parent} holds answers that were made before {name} changed. "
                "Change it back to go on, or choose another output_dir.",
            )

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def add(self, rows: dict[str, dict[str, Any]]) -> None:
        with self.path.open("ab") as file:
            for key, row in rows.items():
                self._offsets[key] = file.tell()
                file.write(f"{key} {json.dumps(row)}\n".encode())
            file.flush()
            os.fsync(file.fileno())

    def write_out(self, keys: list[str], path: Path) -> int:
        """Write these rows as JSON Lines, and count the truncated ones."""
        truncated = 0
        with replacing(path) as partial, partial.open("wb") as out, self.path.open("rb") as file:
            for key in keys:
                file.seek(self._offsets[key])
                row = file.readline().partition(b" ")[2]
                truncated += json.loads(row)["truncated"]
                out.write(row)
        return truncated

    def _read(self) -> dict[str, Any]:
        with self.path.open("r+b") as file:
            header, offset = json.loads(file.readline()), file.tell()
            for line in file:
                if not line.endswith(b"\n"):
                    file.truncate(offset)  # a kill cut it short
                    break
                self._offsets[line.partition(b" ")[0].decode()] = offset
                offset += len(line)
        return header
