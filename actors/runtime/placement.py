"""Reserve room for every actor before any starts, and say at once when the cluster is too small."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from actors.runtime.capacity import autoscaled_nodes, free_places, present_nodes
from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from actors.runtime.resources import ResourceRequest, Resources, check_fit, choose_bundles, described
from actors.runtime.turns import wait_for_turn

SCALING_SECONDS = 1800
SPARE_SECONDS = 5  # for Ray to grant a GPU that looked free


@dataclass(frozen=True)
class Placement:
    """One actor's place. A replacement for a dead actor takes the same one."""

    group: Any
    bundle: int
    gpus: float
    hardware: Hardware
    node: str  # where it was first placed


def _threads(node: Resources, busy_actors: int) -> int:
    """Share a node's cores out. Matrix products slow down several times over when their threads have to take turns."""
    return max(1, int(node.get("CPU", 1)) // busy_actors)


@contextmanager
def _group(bundles: list[Resources], strategy: str = "PACK") -> Iterator[Any]:
    group = placement_group(bundles, strategy=strategy)
    try:
        yield group
    finally:
        remove_placement_group(group)


def _spare_groups(request: ResourceRequest, most: float, held: ExitStack) -> Iterator[Any]:
    """Yield a group for each further actor that free GPUs have room for. None is waited for."""
    for _ in range(int(min(most, free_places(int(request.gpus), request.resource)))):
        with ExitStack() as attempt:
            group = attempt.enter_context(_group([request.bundle()]))
            if not group.wait(SPARE_SECONDS):
                return
            held.push(attempt.pop_all())
        yield group


@contextmanager
def reserve(
    requests: list[ResourceRequest],
    hardware: Hardware,
    wait_seconds: float | None,
    new_log: Callable[[str], Log] = lambda name: Log(),
    most_busy: int | None = None,
    say: Callable[[str], None] = print,
    spare: float = 0,
) -> Iterator[dict[str, list[Placement]]]:
    """Yield the placements by role. With no threads in `hardware`, each node's cores are shared among its actors.

    The first role gets up to `spare` more actors, on GPUs that are free once the job has its turn.
    """
    present = list(present_nodes().values())
    nodes = check_fit(requests, present, autoscaled_nodes())
    needs = f"The job needs {described(requests)}"
    if nodes is not present:
        wait_seconds = wait_seconds and max(wait_seconds, SCALING_SECONDS)
        say(f"{needs}, for which the autoscaler has to add nodes.")
    bundles, actors, strategy = choose_bundles(requests, nodes)
    with ExitStack() as held:
        group = held.enter_context(_group(bundles, strategy))
        wait_for_turn(group, needs, wait_seconds, say)
        seats = [(request, group, bundle) for request, bundle in actors]
        if spare:
            seats += [(requests[0], one, 0) for one in _spare_groups(requests[0], spare, held)]
        nodes_of = {one: placement_group_table(one)["bundles_to_node_id"] for one in {one for _, one, _ in seats}}
        crowds = Counter(nodes_of[one][bundle] for _, one, bundle in seats)
        alive = present_nodes()
        placements: dict[str, list[Placement]] = {request.role: [] for request in requests}
        for request, one, bundle in seats:
            own = placements[request.role]
            node = nodes_of[one][bundle]
            threads = hardware.threads or _threads(alive.get(node, {}), min(crowds[node], most_busy or len(seats)))
            log = new_log(f"{request.role.removesuffix('s')}-{len(own)}")
            held.callback(log.hide_secrets)
            own.append(Placement(one, bundle, request.gpus, replace(hardware, threads=threads, log=log), node))
        yield placements


def gpus_by_host(placements: list[Placement]) -> dict[str, float]:
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    counts: dict[str, float] = {}
    for place in placements:
        counts[hosts[place.node]] = counts.get(hosts[place.node], 0) + place.gpus
    return counts
