"""What relative paths mean, also under `ray job submit`."""

import glob
import os
from pathlib import Path

from pipeline.errors import require
from pipeline.files import require_folder

OUTPUT_ROOT = "BLOCKDRAFT_OUTPUT_ROOT"


def is_url(path: str) -> bool:
    return "://" in path


def is_rays_copy(path: Path) -> bool:
    """Tell the copy that `ray job submit --working-dir` runs a job in, and deletes afterwards."""
    return "working_dir_files" in path.parts and "runtime_resources" in path.parts


def _output_root() -> Path:
    if os.environ.get(OUTPUT_ROOT):
        require_folder(OUTPUT_ROOT, os.environ[OUTPUT_ROOT])
        return Path(os.environ[OUTPUT_ROOT])
    return Path.home() / "blockdraft" if is_rays_copy(Path.cwd()) else Path.cwd()


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def lasting_path(path: str) -> Path:
    """Return an absolute path that outlives the job."""
    resolved = real_path(_output_root() / os.path.expanduser(path))
    require(
        not is_rays_copy(resolved),
        f"{path} lies in Ray's temporary copy of the working directory. Give a lasting folder.",
    )
    return resolved


def existing_path(path: str) -> str:
    """Look for an input in the working directory, and then among the outputs of earlier jobs."""
    if is_url(path) or Path(path).expanduser().exists() or not lasting_path(path).exists():
        return path
    return str(lasting_path(path))


def local_path(path: str) -> Path:
    """Return where an input lies, if it is on this machine."""
    return real_path(existing_path(path.removeprefix("file://")))


def anchored(path: str) -> str:
    """Make a local input's path or glob absolute. Leave a URL, a Hub id, and what lies in Ray's copy, as it is."""
    if is_url(path):
        return path
    absolute = os.path.abspath(os.path.expanduser(existing_path(path)))
    is_local = os.path.exists(absolute) or (glob.has_magic(path) and any(glob.iglob(absolute, recursive=True)))
    return absolute if is_local and not is_rays_copy(Path(absolute)) else path
