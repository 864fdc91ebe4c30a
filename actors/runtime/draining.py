"""Hear Ray's notice that a node is about to go.

`ray drain-node`, an autoscaler and SIGTERM to `ray start --block` all mark a node as draining. It then takes no new
work, and ends as soon as nothing is reserved on it, or at its deadline. Ray tells nobody, so a thread asks.
"""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import ray
from ray._private.state import state as cluster_state
from ray.exceptions import RayError
from ray.util.placement_group import placement_group

from actors.runtime.placement import Placement

POLL_SECONDS = 0.5
ANSWER_SECONDS = 2
HEAD_RESOURCE = "node:__internal_head__"

# The node of each bundle that lies on a draining one. A placement's own may be out of date, as Ray moves the bundles
# of a node that has died.
_leaving: dict[tuple[str, int], str] = {}
_stranded: set[str] = set()  # groups that wait for a dead node's places while they hold the rest, if there are several


class NodeDrained(KeyboardInterrupt):
    """Work was stopped, as by a signal, and can go on elsewhere. The text gives the cause."""


def check_places(placements: Collection[Placement]) -> None:
    for place in placements if _leaving else ():
        if node := _leaving.get((place.group.id.hex(), place.bundle)):
            raise NodeDrained(f"Ray is draining the node {node[:8]}, on which this job runs")
    if _stranded and any(place.group.id.hex() in _stranded for place in placements):
        raise NodeDrained("Several jobs have lost a node, and could wait for each other's GPUs or cores for ever")


def hold_vital_nodes() -> None:
    """Reserve a byte on the head and the driver's node. Ray ends a draining node at once if nothing is reserved."""
    for node in _vital_nodes():
        placement_group([{"memory": 1}], bundle_label_selector=[{"ray.io/node-id": node}])


@contextmanager
def hearing_notices(on_loss: Callable[[str], None]) -> Iterator[None]:
    """If the job cannot outlive a draining node, tell `on_loss`, and stop as for SIGTERM."""
    vital = _vital_nodes()
    done = threading.Event()

    def listen() -> None:
        while not done.wait(POLL_SECONDS):
            with suppress(RayError):  # ask again. If the cluster is gone for good, the watchdog says so.
                draining = cluster_state.get_draining_nodes()
                if lost := [name for node, name in vital.items() if node in draining]:
                    on_loss(f"{lost[0]} is being drained, as it is after SIGTERM or before a pre-emption")
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
                _note_places(draining)

    thread = threading.Thread(target=listen, name="blockdraft-draining", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(ANSWER_SECONDS)  # its questions have no timeout


def _note_places(draining: Collection[str]) -> None:
    global _leaving, _stranded
    has_lost = draining or not all(node["Alive"] for node in ray.nodes())
    groups = cluster_state.placement_group_table() if has_lost else {}
    waiting = {group for group, table in groups.items() if table["state"] == "RESCHEDULING"}
    _stranded = waiting if len(waiting) > 1 else set()
    _leaving = {
        (group, bundle): node
        for group, table in groups.items()
        for bundle, node in table["bundles_to_node_id"].items()
        if node in draining
    }


def _vital_nodes() -> dict[str, str]:
    """Return what to call the nodes without which no job goes on, by their ids."""
    heads = {node["NodeID"]: "its head" for node in ray.nodes() if HEAD_RESOURCE in node["Resources"]}
    return {ray.get_runtime_context().get_node_id(): "the driver's node", **heads}
