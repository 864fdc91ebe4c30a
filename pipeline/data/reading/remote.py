"""Data files at a URL, through fsspec. No name and no message holds the URL's password or its query."""

import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import fsspec

from pipeline.errors import UserError, first_line


def shown(url: str) -> str:
    return re.sub(r"(?<=://)(?:[^/@:]*:.*|[^/]*)@", "", url).partition("?")[0]


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system passes on what its own client raises
        may_quote = shown(url) == url or isinstance(error, ImportError)
        status = getattr(error.__cause__ or error, "status", "")
        cause = first_line(error) if may_quote and url != str(error) else f"{type(error).__name__} {status}".strip()
        raise UserError(
            f"{shown(url)} cannot be read ({cause}). Check the URL and its credentials, or give a local copy."
        ) from None


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(repr=False)
    system: Any = field(repr=False)
    path: str = field(repr=False)  # as its file system names it

    def __str__(self) -> str:
        return shown(self.url)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @cached_property
    def copy(self) -> Path:
        """A private temporary file, so that it is fetched once and read as often as needed."""
        with tempfile.NamedTemporaryFile(prefix="blockdraft-", delete=False) as file:
            weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
            with _reaching(self.url):
                self.system.get_file(self.path, file.name)
        return Path(file.name)


def files_at(url: str) -> tuple[list[RemoteFile], str | None]:
    """Return the file, or the files of a glob or a folder. For a folder, return how their names begin too."""
    with _reaching(url):
        system, path = fsspec.url_to_fs(url)
        is_glob = "*" in shown(url)
        if not is_glob and not url.endswith("/") and system.info(path)["type"] != "directory":
            return [RemoteFile(url, system, path)], None
        found = system.glob(path, detail=True) if is_glob else system.find(path, detail=True)
    paths = [name for name, about in found.items() if about["type"] == "file"]
    folder = None if is_glob else shown(system.unstrip_protocol(path)).rstrip("/")
    return [RemoteFile(system.unstrip_protocol(name), system, name) for name in paths], folder
