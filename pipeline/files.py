"""Writes that a kill or a full disk cannot leave half done, and who may read them."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, first_line, require

USUAL_FILE = 0o666  # less the umask
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
OTHERS = 0o077  # the rights of everyone but the owner

_private: list[Path] = []


@contextmanager
def keeping_private(paths: Collection[Path]) -> Iterator[None]:
    """Meanwhile, a new file at or below one of these paths is for its owner alone."""
    before = list(_private)
    _private.extend(paths)
    try:
        yield
    finally:
        _private[:] = before


def mode_for(new_file: Path) -> int:
    return PRIVATE_FILE if any(new_file.is_relative_to(path) for path in _private) else USUAL_FILE


def make_private(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & OTHERS:
        with suppress(PermissionError):  # it is another user's
            path.chmod(mode & ~OTHERS)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. It takes the place of `path` only once it is whole and on disk.

    It gets the rights of the file that it replaces, and is at no time more open than it ends.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # a kill may have left one
        partial.touch(PRIVATE_FILE if path.exists() else mode_for(path))
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, which a server under another user cannot read
        sync(partial)
        if path.is_file():
            _pass_rights_on(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _pass_rights_on(old: Path, new: Path) -> None:
    group = old.stat().st_gid
    with suppress(OSError):
        os.chown(new, -1, group)
    if new.stat().st_gid == group:
        shutil.copystat(old, new)  # with any access control list
        os.utime(new)
    else:  # which is not ours to give, so the new group gets what everyone does
        mode = stat.S_IMODE(old.stat().st_mode)
        new.chmod(mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path, cure: str) -> dict[str, Any]:
    """Read a file that should hold one JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}). {cure}") from error
    require(isinstance(value, dict), f"{path} does not hold a JSON object. {cure}")
    return value


def object_in(text: bytes) -> dict[str, Any]:
    """Return the JSON object in `text`, or an empty one if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """Return a fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cache_home() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    require_folder("XDG_CACHE_HOME", chosen)
    return Path(chosen or Path.home() / ".cache") / "blockdraft"


def require_folder(name: str, place: str) -> None:
    """Refuse a URL as a place to write. `Path` turns its two slashes into one."""
    require(
        not re.match(r"[\w+.:-]+:/", place),
        f"{name} is the URL {place}, and blockdraft writes only to folders. Give a folder, on a mounted bucket if you "
        "like, or copy the results there afterwards.",
    )
