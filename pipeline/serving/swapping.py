"""Replace several files of a folder in one step, so that a reader finds all the old ones or all the new.

Each name first becomes a link, through `current`, to its old content. Pointing `current` at the new files is the one
step. Then the links become files again.

A mounted bucket may have no links. There, the file without which the others count for nothing goes first and comes back
last, and whoever writes next completes what a kill has cut short.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.files import sync

STAGE = ".replacing"
MOVING = "moving"  # in the stage, once the new files are whole and may be moved in one by one


@contextmanager
def replacing_together(folder: Path, last: str) -> Iterator[Path]:
    """Yield a folder for the new files. Without the file `last`, the others count for nothing."""
    stage = folder / STAGE
    _settle(folder, last)  # after a kill
    try:
        (stage / "new").mkdir(parents=True)
        yield stage / "new"
        names = os.listdir(stage / "new")
        for name in names:
            if (folder / name).is_file():
                shutil.copymode(folder / name, stage / "new" / name)
            sync(stage / "new" / name)
        if (folder / last).exists() and _has_links(stage):
            _swap(folder, names)
        else:
            (stage / MOVING).touch()
    finally:
        _settle(folder, last)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), destination)
    except OSError:  # another file system, or one without hard links
        shutil.copy(source, destination)


def _has_links(stage: Path) -> bool:
    try:
        (stage / "current").symlink_to("old")
    except OSError:
        return False
    return True


def _swap(folder: Path, names: list[str]) -> None:
    stage = folder / STAGE

    def point(link: Path, to: Path) -> None:
        (stage / "link").symlink_to(to)
        (stage / "link").replace(link)

    (stage / "old").mkdir()
    for name in names:
        if (folder / name).is_file():
            link_or_copy(folder / name, stage / "old" / name)
        point(folder / name, Path(STAGE, "current", name))
    point(stage / "current", Path("new"))


def _settle(folder: Path, last: str) -> None:
    """Put the files that are current in their places."""
    if not (folder / STAGE).exists():
        return
    new = folder / STAGE / "new"
    if (folder / STAGE / MOVING).exists() and (new / last).exists():
        (folder / last).unlink(missing_ok=True)
        for name in sorted(os.listdir(new), key=lambda name: name == last):
            (new / name).replace(folder / name)
    for link in list(folder.iterdir()):
        if link.is_symlink() and link.readlink() == Path(STAGE, "current", link.name):
            if link.exists():
                (folder / link.readlink()).replace(link)
            else:
                link.unlink()
    sync(folder)
    shutil.rmtree(folder / STAGE)
