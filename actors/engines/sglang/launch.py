"""Start SGLang so that it neither kills the actor nor leaves files behind."""

import os
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from actors.engines.watch import Watch
from actors.runtime.hardware import Hardware


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _unlink_engine_files() -> None:
    """Take the names off the shared memory that a started engine has mapped. It would outlive the engine otherwise."""
    mapped: set[int] = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            regions = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped.update(int(region.split()[4]) for region in regions if " /dev/shm/" in region)
    for entry in os.scandir("/dev/shm"):
        if entry.name.startswith(("sglang_loads_", "sgl_shm_mq_", "sem.mp-")) and entry.inode() in mapped:
            Path(entry.path).unlink(missing_ok=True)


def _raise_child_failure(signal_number: int, frame: object) -> None:
    """Answer the SIGQUIT that a failing process of the engine sends. SGLang would kill the actor, cause and all."""
    raise ChildProcessError("a process of the engine failed")


def launch(arguments: dict[str, Any], hardware: Hardware) -> tuple[Any, Watch, dict[str, Any]]:
    """Return the engine, its watch, and what it says of itself."""
    # SGLang makes this process's locks named files. One for progress bars would stay in /dev/shm after a kill.
    tqdm.set_lock(threading.RLock())
    import sglang

    engine = sglang.Engine(**arguments, custom_sigquit_handler=_raise_child_failure)
    facts = engine.get_server_info()  # its first request takes SIGQUIT over, so that must come before we take it back
    _unlink_engine_files()
    watch = Watch("SGLang", hardware)
    if threading.current_thread() is threading.main_thread():
        engine.loop.remove_signal_handler(signal.SIGQUIT)
        signal.signal(signal.SIGQUIT, watch.alarm)
    return engine, watch, facts
