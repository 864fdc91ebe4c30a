"""Notice the loss of the cluster itself.

Without a raylet or a GCS, Ray's calls block or retry for as long as they are allowed to, and no checkpoint can be
written. So a thread watches, and ends the process from outside those calls.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray

from actors.runtime.interrupts import end_this_process, stop_at_once, stop_requested

POLL_SECONDS = 0.5
ANSWER_SECONDS = 5
SILENT_SECONDS = 30  # Ray itself ends a driver after 60, without a word of ours
VITAL_PROCESSES = {"gcs_server": "GCS", "raylet": "raylet"}


def dead_process() -> str | None:
    """Say which vital process of a cluster that we started has died, if any."""
    node = ray._private.worker._global_node
    for kind, name in VITAL_PROCESSES.items():
        for info in node.all_processes.get(kind, ()):
            if info.process.poll() == -signal.SIGKILL:
                return f"its {name} died of SIGKILL, which the kernel sends when memory runs out"
            if info.process.poll() is not None:
                return f"its {name} died, with status {info.process.returncode}"
    return None


class NodeProbe:
    """Asks the GCS of a cluster that we joined about the driver's own node."""

    def __init__(self) -> None:
        self._client = ray._private.worker.global_worker.gcs_client
        self._node = ray.NodeID.from_hex(ray.get_runtime_context().get_node_id())
        self._failures = 0
        self._first_failure = 0.0

    def __call__(self) -> str | None:
        asked = time.monotonic()
        try:
            (alive,) = self._client.check_alive([self._node], ANSWER_SECONDS)
        except Exception:  # gRPC's errors arrive as several of Ray's types
            if not self._failures:
                self._first_failure = asked
            self._failures += 1
            # One failure is not enough: this process may have been suspended during the call.
            lost = self._failures > 2 and time.monotonic() - self._first_failure > SILENT_SECONDS
            return "its GCS does not answer" if lost else None
        self._failures = 0
        return None if alive else "the raylet of the driver's node was stopped, or died"


@contextmanager
def watching(find_loss: Callable[[], str | None], on_loss: Callable[[str], None]) -> Iterator[None]:
    done = threading.Event()

    def check() -> None:
        loss = find_loss()
        if loss is None:
            return
        if stop_requested.is_set():  # the cluster may have had the same signal, or have given notice
            stop_at_once()
        on_loss(loss)
        end_this_process(1)

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            check()

    thread = threading.Thread(target=watch, name="blockdraft-watchdog", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        done.set()
        thread.join()
        check()  # the error may be the first sign of the loss
        raise
    finally:
        done.set()
        thread.join()
