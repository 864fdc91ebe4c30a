"""What holds prompts is no more open than their source."""

import glob
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jobs.folders.outputs import ANSWERS, HELD_OUT_ANSWERS, JOURNAL, OUTPUTS, RECIPE, RECORD
from jobs.folders.ownership import writer_of
from jobs.folders.paths import is_rays_copy, is_url, local_path, real_path
from pipeline.files import OTHERS, USUAL_FILE, keeping_private, make_private
from pipeline.hub import looks_like_hub_id

SOURCES = ("data.path", "eval.path")
STORED = (ANSWERS, JOURNAL, RECORD)  # which a job goes on from, even once their source is gone
SETTINGS = (RECIPE, "config.yaml", *(f"config.{command}.yaml" for command in OUTPUTS))
HOLD_PROMPTS = (
    *(*STORED, HELD_OUT_ANSWERS, "preview.jsonl", "generations.jsonl", "eval/generations.jsonl", "report.html"),
    *("logs", "skipped.jsonl", "summary.json", "eval/summary.json"),  # errors and reasons quote the records
    *SETTINGS,  # data.template_options may hold a system prompt
)
ACTORS_LOG = "logs/*-[0-9]*.log"  # the user may keep others there


@dataclass(frozen=True)
class Audience:
    """Who can read a file that is made in the usual way in an output folder."""

    folder: Path
    mode: int
    group: int

    @classmethod
    def of(cls, folder: Path) -> "Audience":
        umask = os.umask(OTHERS)
        os.umask(umask)
        status = folder.stat()
        return cls(folder, USUAL_FILE & ~umask, status.st_gid if status.st_mode & stat.S_ISGID else os.getegid())

    def can_read(self, file: Path) -> bool:
        """Tell whether they can read this file. A closed folder that also lies above the outputs does not count."""
        file = real_path(file)
        own_folders = [above for above in file.parents if not self.folder.is_relative_to(above)]
        can_enter = all(self._has(above, stat.S_IXGRP, stat.S_IXOTH) for above in own_folders)
        return can_enter and self._has(file, stat.S_IRGRP, stat.S_IROTH)

    def _has(self, path: Path, groups_right: int, everyones_right: int) -> bool:
        status = path.stat()
        is_that_group = status.st_gid == self.group and not self.mode & stat.S_IROTH
        return bool(status.st_mode & groups_right and (is_that_group or status.st_mode & everyones_right))


@contextmanager
def as_private_as(inputs: dict[str, list[str]], folder: Path) -> Iterator[None]:
    """Keep the folder's files that hold prompts to their owner, if their usual audience cannot read every source."""
    audience = Audience.of(folder)
    holders = [folder / name for name in HOLD_PROMPTS]
    is_private = not all(_is_open(name, audience) for key in SOURCES for name in inputs.get(key, ()))
    if is_private:
        _close_earlier_outputs(holders, audience)
    stays_private = not all(audience.can_read(file) for name in STORED for file in _files_at(folder / name))
    with keeping_private(holders if is_private or stays_private else []):
        yield


def _is_open(source: str, audience: Audience) -> bool:
    """Tell whether the audience can read all of a source. URLs, Hub data sets and Ray's uploads count as private."""
    if is_url(source.removeprefix("file://")):
        return False
    path = local_path(source)
    files = _files_at(path) or [Path(name) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)]
    if not files:
        return not looks_like_hub_id(source.partition(":")[0].partition("@")[0])
    return not is_rays_copy(path) and all(map(audience.can_read, files))


def _files_at(path: Path) -> list[Path]:
    below = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return [file for file in (path, *below) if os.path.isfile(file)]


def _close_earlier_outputs(holders: list[Path], audience: Audience) -> None:
    """Make the outputs of earlier jobs private, unless the user has opened one to a group alone."""
    for file in (file for holder in holders for file in _files_at(holder)):
        mode = stat.S_IMODE(file.stat().st_mode)
        if (mode & stat.S_IROTH or mode == audience.mode) and _is_ours(file, audience.folder):
            make_private(file)


def _is_ours(file: Path, folder: Path) -> bool:
    if file.name in SETTINGS:
        return b"# Written by blockdraft " in file.read_bytes()
    return bool(writer_of(file)) and (not file.is_relative_to(folder / "logs") or file.match(ACTORS_LOG))
