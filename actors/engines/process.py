"""An engine's processes, and what they would leave behind."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from actors.runtime.killing import kill_trees

# Run a command beside a guard, which kills their process group once our end of its pipe is closed. The kernel closes
# that however this process ends. The guard is nobody's child, so a killed tree of processes does not take it along.
GUARDED = """
exec 3<&0 </dev/null
( (read -r _ <&3; rm -rf -- "$0"; kill -s KILL 0) & )
exec "$@" 3<&-
"""
SHARED_FILES = ("sglang_loads_", "sgl_shm_mq_", "sem.mp-", "psm_")
POLL_SECONDS = 0.05


class GuardedProcess:
    """A command whose processes, and whose scratch folder, never outlive this process."""

    def __init__(self, words: list[str], variables: dict[str, str], scratch: Path) -> None:
        self._scratch = scratch
        self._process = psutil.Popen(
            ["sh", "-c", GUARDED, str(scratch), *words], stdin=subprocess.PIPE, env=variables, start_new_session=True
        )

    def ending(self) -> str | None:
        """Say how it has ended, if it has."""
        status = self._process.poll()
        if status is None:
            return None
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"

    def stop(self) -> None:
        """Return once all its memory is free."""
        unlink_shared_memory()
        group = [one for one in psutil.process_iter() if _group_of(one) == self._process.pid]
        killed = kill_trees([self._process, *group])
        self._process.communicate()
        shutil.rmtree(self._scratch, ignore_errors=True)
        while any(map(_holds_memory, killed)):
            time.sleep(POLL_SECONDS)


def _group_of(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getpgid(process.pid)
    return None


def _holds_memory(process: psutil.Process) -> bool:
    """A killed process has its memory, on a GPU too, until its last thread has gone."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unlink_shared_memory() -> None:
    """Take the names off the shared memory that a started engine has mapped. It would outlive the engine otherwise."""
    mapped: set[int] = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            regions = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped.update(int(region.split()[4]) for region in regions if " /dev/shm/" in region)
    for entry in os.scandir("/dev/shm"):
        if entry.name.startswith(SHARED_FILES) and entry.inode() in mapped:
            Path(entry.path).unlink(missing_ok=True)
