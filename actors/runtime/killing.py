"""Kill processes together with all that they have started."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def kill_children() -> list[psutil.Process]:
    return kill_trees(psutil.Process().children())


def kill_trees(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Kill these processes and all under them, and return them."""
    killed = []
    for process in roots:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # or it could start another meanwhile
            killed += kill_trees(process.children())
            process.kill()
            killed.append(process)
    return killed
