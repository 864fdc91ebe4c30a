"""Open a file as bytes or as text, through its compression, and only as far as it went when it was first seen."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path, PurePath
from typing import IO, Any

from fsspec.compression import compr

from pipeline.data.reading.records import MAX_BLANK, MAX_CHARACTERS, TooLong, too_blank
from pipeline.errors import require

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
# The first bytes decide, since a browser may unpack a download and keep its name.
SIGNATURES = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bz2", b"\xfd7zXZ": "xz"}
UNDECODED = re.compile("[\udc80-\udcff]")  # how bytes that are not valid text arrive
BLANK = re.compile(r"[\s,;|]*")  # a table's empty rows too


def plain_name(path: PurePath) -> str:
    """Return the name in lower case, without the suffix of a compression."""
    return path.stem.lower() if path.suffix.lower() in COMPRESSIONS else path.name.lower()


class _Beginning(io.RawIOBase):
    """The first bytes of an open file."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file = file
        self._size = size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(self._size + offset) if whence == io.SEEK_END else self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._size - self._file.tell())]) or 0


class DataFile:
    """A file up to the size that it had at first, so that a growing log's digest and records are of the same bytes."""

    def __init__(self, path: Path, name: str, default_encoding: str) -> None:
        self.name = name  # for messages
        self.default_encoding = default_encoding
        self._path = path
        self._first_seen = path.stat()
        self._digest: str | None = None

    def digest(self) -> str:
        self._digest = self._digest or self._present_digest()
        return self._digest

    def check_unchanged(self) -> None:
        """Refuse a file whose bytes are no longer those of its digest, as when a log has been rotated."""
        version = attrgetter("st_ino", "st_size", "st_ctime_ns")
        is_untouched = version(self._path.stat()) == version(self._first_seen)
        require(
            is_untouched or self._digest is None or self._digest == self._present_digest(),
            f"{self.name} was rewritten while it was being read. Give a copy of it, or run the same command again.",
        )

    def _present_digest(self) -> str:
        with self._raw() as raw:
            return hashlib.file_digest(raw, "sha256").hexdigest()

    @contextmanager
    def _raw(self) -> Iterator[io.BufferedReader]:
        with io.FileIO(self._path) as file:
            yield io.BufferedReader(_Beginning(file, self._first_seen.st_size), 2**16)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self._raw() as raw:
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
        blank = 0
        with self.text() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise TooLong(f"{self.name} line {number}")
                blank = blank + len(line) if BLANK.fullmatch(line) else 0
                if blank > MAX_BLANK:
                    raise too_blank(f"{self.name} line {number}")
                yield line.removeprefix("\ufeff")  # files that were joined keep their marks
