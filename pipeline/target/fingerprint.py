"""Tell targets apart by their content, wherever their files lie."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.files import cache_home, digest, file_digest

if TYPE_CHECKING:
    from pipeline.target.spec import TargetSpec


def _remembered_digest(file: Path) -> str:
    """Read a large file once, and keep the result for as long as its size and times stay the same."""
    stat = file.stat()
    if stat.st_size < 2**26:
        return file_digest(file)
    note = cache_home() / "digests" / digest([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    known = note.read_text(errors="replace") if note.exists() else ""
    if len(known) == 64:
        return known
    found = file_digest(file)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def model_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *sorted(folder.glob("*.safetensors"))]


def files_fingerprint(files: list[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        return digest(list(pool.map(_remembered_digest, files)))


def target_fingerprint(target: "TargetSpec") -> str:
    return files_fingerprint(model_files(target.folder()))
