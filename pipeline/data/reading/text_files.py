"""Open a file as bytes or as text, through its compression."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fsspec.compression import compr

from pipeline.data.reading.records import MAX_CHARACTERS, TooLong

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
# The first bytes decide, since a browser may unpack a download and keep its name.
SIGNATURES = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bz2", b"\xfd7zXZ": "xz"}
UNDECODED = re.compile("[\udc80-\udcff]")  # how bytes that are not valid text arrive


def plain_name(path: Path) -> str:
    """Return the name in lower case, without the suffix of a compression."""
    return path.stem.lower() if path.suffix.lower() in COMPRESSIONS else path.name.lower()


@dataclass(frozen=True)
class DataFile:
    path: Path
    default_encoding: str

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            start = raw.peek(8)
            compression = next((name for signature, name in SIGNATURES.items() if start.startswith(signature)), None)
            yield compr[compression](raw, mode="rb")

    def start(self) -> bytes:
        with self.binary() as stream:
            return stream.read(8)

    def encoding(self) -> str:
        detected = json.detect_encoding(self.start())
        return self.default_encoding if detected == "utf-8" else detected

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with self.binary() as stream:
            yield io.TextIOWrapper(stream, self.encoding(), errors="surrogateescape", newline="")

    def lines(self) -> Iterator[str]:
        with self.text() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise TooLong(f"{self.path} line {number}")
                yield line.removeprefix("\ufeff")  # files that were joined keep their marks
