"""Where a command writes, and the lock that keeps a second job out of the same folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.errors import UserError, first_line, require

OUTPUT_ROOT = "BLOCKDRAFT_OUTPUT_ROOT"


def _is_rays_copy(path: Path) -> bool:
    """`ray job submit --working-dir` runs the job in a copy that Ray deletes afterwards."""
    return "working_dir_files" in path.parts and "runtime_resources" in path.parts


def lasting_path(path: str) -> Path:
    """An absolute path that outlives the job."""
    given = Path(path).expanduser()
    base = Path(
        os.environ.get(OUTPUT_ROOT) or (Path.home() / "blockdraft" if _is_rays_copy(Path.cwd()) else Path.cwd())
    )
    resolved = (base / given).resolve()
    if _is_rays_copy(resolved):
        raise UserError(f"{path} lies in Ray's temporary copy of the working directory. Give a lasting folder.")
    return resolved


def existing_path(path: str) -> str:
    """An input may be in the working directory, or be the output of an earlier job."""
    return path if Path(path).expanduser().exists() or not lasting_path(path).exists() else str(lasting_path(path))


def output_dir(configured: str | None, command: str) -> Path:
    folder = lasting_path(configured or f"outputs/{command}")
    require(
        command not in ("eval", "prepare") or not (folder / "metrics.jsonl").exists(),
        f"{folder} holds a training run, whose summary {command} would overwrite. Choose another output_dir.",
    )
    return folder


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """The lock dies with its process, so a killed job never blocks the next one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is running in {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"output_dir {folder} cannot be written to ({first_line(error)}). Choose another.") from error
    with lock:
        yield
