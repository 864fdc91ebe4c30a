"""After a node of the job is drained, wait until the cluster has room for the job without it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from actors.runtime.capacity import autoscaled_nodes, present_nodes
from actors.runtime.draining import NodeDrained
from actors.runtime.interrupts import stop_requested
from actors.runtime.resources import ResourceRequest, bundles_for, fits
from jobs.reporting.console import say, warn
from jobs.reporting.outcome import RUN_AGAIN, report_failure

POLL_SECONDS = 1


@contextmanager
def room_after_a_drain(requests: list[ResourceRequest], seconds: float) -> Iterator[None]:
    """Pass NodeDrained on once the command can begin again, and otherwise stop. Release the job's places inside."""
    try:
        yield
    except NodeDrained as drained:
        if stop_requested.is_set():
            raise KeyboardInterrupt from drained
        warn(f"{drained}. The job goes on elsewhere, from what it has saved.")
        wait_for_room(drained, requests, seconds)
        raise


def wait_for_room(drained: NodeDrained, requests: list[ResourceRequest], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    if not _has_room(requests):
        say(f"The other nodes have no room for it. Waiting up to cluster.timeout={seconds:g} seconds for more.")
    while not _has_room(requests):
        if time.monotonic() > deadline:
            report_failure(f"{drained}, and no other has taken its place. {RUN_AGAIN}")
            raise KeyboardInterrupt from drained
        time.sleep(POLL_SECONDS)


def _has_room(requests: list[ResourceRequest]) -> bool:
    bundles, _ = bundles_for(requests)
    return fits(bundles, list(present_nodes().values())) or fits(bundles, autoscaled_nodes())
