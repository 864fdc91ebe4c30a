"""What relative paths mean, however a job was started.

Outputs start from the root. Inputs are looked for in the working directory, and then under the root.
"""

import glob
import os
from pathlib import Path

from pipeline.errors import require
from pipeline.files import require_folder

OUTPUT_ROOT = "BLOCKDRAFT_OUTPUT_ROOT"
SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # which `ray job submit` gives to a job


def is_url(path: str) -> bool:
    return "://" in path


def is_rays_copy(path: Path) -> bool:
    """Tell the copy that `ray job submit --working-dir` runs a job in, and deletes afterwards."""
    return "working_dir_files" in path.parts and "runtime_resources" in path.parts


def is_submitted() -> bool:
    """Tell whether `ray job submit` started this job, whose working directory is then not the user's."""
    return SUBMITTED in os.environ or is_rays_copy(Path.cwd())


def _output_root() -> Path:
    if os.environ.get(OUTPUT_ROOT):
        require_folder(OUTPUT_ROOT, os.environ[OUTPUT_ROOT])
        return Path(os.environ[OUTPUT_ROOT])
    return Path.home() / "blockdraft" if is_submitted() else Path.cwd()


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


def is_here(path: str) -> bool:
    """Tell whether a path or a glob names anything."""
    path = os.path.expanduser(path)
    return os.path.exists(path) or (glob.has_magic(path) and any(glob.iglob(path, recursive=True)))


def places_for(path: str) -> list[Path]:
    """Return the folders that an input's path may start from, in order. A whole path has none."""
    if is_url(path) or os.path.isabs(os.path.expanduser(path)):
        return []
    return list(dict.fromkeys([Path.cwd(), real_path(_output_root())]))


def existing_path(path: str) -> str:
    """Look for an input in the working directory, and then among the outputs of earlier jobs."""
    elsewhere = (str(place / path) for place in places_for(path)[1:])
    return path if is_here(path) else next(filter(is_here, elsewhere), path)


def local_path(path: str) -> Path:
    """Return where an input lies, if it is on this machine."""
    return real_path(existing_path(path.removeprefix("file://")))


def anchored(path: str) -> str:
    """Make a local input's path or glob absolute. Leave a URL or a Hub id as it is."""
    return os.path.abspath(os.path.expanduser(path)) if not is_url(path) and is_here(path) else path
