"""Tell targets apart by their content, wherever their files lie."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from pipeline.files import cache_home, digest, file_digest
from pipeline.hub import ModelFiles

LARGE_BYTES = 2**26
DIGEST_LENGTH = 64


def digests_of(files: ModelFiles, names: list[str]) -> dict[str, str]:
    folder = files.fetch(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(_digest, (folder / name for name in names)), strict=True))


def _digest(file: Path) -> str:
    stat = file.stat()
    if stat.st_size < LARGE_BYTES:
        return file_digest(file)
    return _remembered_digest(file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _remembered_digest(file: Path, *size_and_times: int) -> str:
    """Read a large file once, and keep the result for as long as its size and times stay the same."""
    note = cache_home() / "digests" / digest([str(file), *size_and_times])
    with suppress(OSError), FileLock(note.with_suffix(".lock")):  # or each actor of a node would read the file
        if not note.exists() or note.stat().st_size != DIGEST_LENGTH:
            note.write_text(file_digest(file))
        return note.read_text(errors="replace")
    return file_digest(file)
