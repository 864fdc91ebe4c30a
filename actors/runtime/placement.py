"""Reserve room for every actor before any starts, and say at once when the cluster is too small."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from actors.runtime.turns import wait_for_turn
from pipeline.errors import require

SPILL_THRESHOLD = 0.8  # Ray's
TOKEN_AMOUNT = 0.01  # actors ask for almost no CPU, so that a small machine can hold them all
SCALING_SECONDS = 1800
SPARE_SECONDS = 5  # for Ray to grant a GPU that looked free
MOST_NODES = 4096  # of a kind that an autoscaler may add without limit
STORE = "object_store_memory"
Resources = dict[str, float]


@dataclass(frozen=True)
class ResourceRequest:
    """What the actors of one role ask for."""

    role: str
    count: int
    gpus: float  # each; below 1, the actor shares one GPU with all others that ask for less than 1
    resource: str | None = None  # a custom Ray resource that their nodes must have

    def bundle(self) -> Resources:
        bundle = {"CPU": TOKEN_AMOUNT}
        if self.gpus:
            bundle["GPU"] = max(self.gpus, 1)
        if self.resource:
            bundle[self.resource] = TOKEN_AMOUNT
        return bundle

    def describe(self) -> str:
        text = f"{self.count} {self.role.removesuffix('s') if self.count == 1 else self.role}"
        if self.gpus:
            text += f" with {self.gpus:g} GPU{'s' * (self.gpus > 1)}{' each' * (self.count > 1)}"
        if self.resource:
            text += f" on nodes with the resource '{self.resource}'"
        return text


@dataclass(frozen=True)
class Placement:
    """One actor's place. A replacement for a dead actor takes the same one."""

    group: Any
    bundle: int
    gpus: float
    hardware: Hardware
    node: str  # where it was first placed


def present_nodes() -> dict[str, Resources]:
    """Leave out those that are draining, where Ray starts nothing new."""
    draining = cluster_state.get_draining_nodes()
    alive = {node["NodeID"]: dict(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    return {name: resources for name, resources in alive.items() if name not in draining}


def autoscaled_nodes() -> list[Resources]:
    """Return the nodes of the cluster at its largest, if it has an autoscaler."""
    config = cluster_state.get_cluster_config()
    return [
        dict(group.resources)
        for group in (config.node_group_configs if config else ())
        for _ in range(group.max_count if 0 <= group.max_count < MOST_NODES else MOST_NODES)
    ]


def cluster_gpus() -> int:
    """Count those that the cluster has, or can get."""
    return int(
        max(sum(node.get("GPU", 0) for node in nodes) for nodes in (present_nodes().values(), autoscaled_nodes()))
    )


def present_gpus() -> int:
    return int(sum(node.get("GPU", 0) for node in present_nodes().values()))


def free_places(gpus_each: int, resource: str | None) -> int:
    """Count how many actors of this size the free GPUs have room for."""
    free = cluster_state.available_resources_per_node()
    nodes = [name for name, resources in present_nodes().items() if resource is None or resource in resources]
    return sum(int(free.get(name, {}).get("GPU", 0)) // gpus_each for name in nodes)


def single_node() -> bool:
    return len(present_nodes()) == 1


def check_store(batch_bytes: int, window: int, *roles: list[Placement]) -> float:
    """A node's store holds what its own actors capture or train on. Return the bytes that the fullest has to spare."""
    nodes = present_nodes()
    spare = math.inf
    for name in {place.node for role in roles for place in role}:
        share = sum(sum(place.node == name for place in role) / len(role) for role in roles)
        held, store_bytes = min(window, math.ceil(window * share)), nodes.get(name, {}).get(STORE, math.inf)
        check_held(held, batch_bytes, store_bytes)
        spare = min(spare, SPILL_THRESHOLD * store_bytes - held * batch_bytes)
    return spare


def held_at_least(window: int, requests: list[ResourceRequest], nodes: list[Resources]) -> int:
    """Count the micro-batches in the fullest node's store, with the actors spread as widely as they can be."""
    open_nodes = sum(any(fits([request.bundle()], [node]) for request in requests) for node in nodes)
    spread = min(open_nodes, len(bundles_for(requests)[0]))
    return min(window, math.ceil(window * len(requests) / spread))


def check_held(held: int, batch_bytes: int, store_bytes: float) -> None:
    require(
        held * batch_bytes <= SPILL_THRESHOLD * store_bytes,
        f"The stream holds up to {held} micro-batches of {batch_bytes / 1e9:.2f} GB, "
        f"{held * batch_bytes / 1e9:.2f} GB in all, but a node's object store has {store_bytes / 1e9:.2f} GB and "
        f"spills to disk past {SPILL_THRESHOLD:.0%} of that. Lower cluster.window or train.row_tokens, or enlarge the "
        "store (cluster.store_gb, or ray start --object-store-memory, and /dev/shm).",
    )


def check_resources(requests: list[ResourceRequest], nodes: list[Resources]) -> None:
    for request in requests:
        require(
            not request.count or not request.resource or any(request.resource in node for node in nodes),
            f"The {request.role} ask for the resource '{request.resource}', which no node has. Join a cluster whose "
            "nodes have it (ray start --resources), or unset cluster.trainer_resource and cluster.capturer_resource.",
        )


def check_fit(requests: list[ResourceRequest], present: list[Resources], possible: list[Resources]) -> list[Resources]:
    """Return the nodes that hold the actors: the present ones, or else those of the cluster at its largest."""
    check_resources(requests, present + possible)
    bundles, _ = bundles_for(requests)
    if fits(bundles, present):
        return present
    require(
        fits(bundles, possible),
        f"The job needs {described(requests)}, and that does not fit the cluster's nodes, which have "
        f"{[int(node.get('GPU', 0)) for node in present]} GPUs. Add nodes, or ask for less under cluster.*.",
    )
    return possible


def described(requests: list[ResourceRequest]) -> str:
    gpus = sum(bundle.get("GPU", 0) for bundle in bundles_for(requests)[0])
    asked = ", ".join(request.describe() for request in requests if request.count)
    return f"{gpus:g} GPU{'s' * (gpus > 1)} ({asked})" if gpus else f"room for {asked}"


def fits(bundles: list[Resources], nodes: list[Resources]) -> bool:
    """Place the most demanding bundles first, each on the first node with room."""
    nodes = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: (-len(bundle), -bundle.get("GPU", 0))):
        with_room = [node for node in nodes if all(node.get(name, 0) >= amount for name, amount in bundle.items())]
        if not with_room:
            return False
        for name, amount in bundle.items():
            with_room[0][name] -= amount
    return True


def bundles_for(requests: list[ResourceRequest]) -> tuple[list[Resources], list[tuple[ResourceRequest, int]]]:
    """Return the bundles, and each actor's request and bundle. A bundle lies on one node, and so does an engine."""
    bundles: list[Resources] = []
    actors = []
    shared_bundle = None
    for request in requests:
        for _ in range(request.count):
            shares_gpu = 0 < request.gpus < 1
            if shares_gpu and shared_bundle is not None:
                actors.append((request, shared_bundle))
                continue
            if shares_gpu:
                shared_bundle = len(bundles)
            actors.append((request, len(bundles)))
            bundles.append(request.bundle())
    return bundles, actors


def side_by_side(requests: list[ResourceRequest]) -> tuple[list[Resources], list[tuple[ResourceRequest, int]]]:
    """Likewise, with the first two roles dealt over as many bundles as the smaller has actors."""
    first, second, *others = requests
    bundles: list[Resources] = [{} for _ in range(min(first.count, second.count))]
    actors = []
    for request in (first, second):
        for number in range(request.count):
            index = number % len(bundles)
            bundles[index] = dict(Counter(bundles[index]) + Counter(request.bundle()))
            actors.append((request, index))
    more_bundles, more_actors = bundles_for(others)
    return bundles + more_bundles, actors + [(request, len(bundles) + index) for request, index in more_actors]


def _choose_bundles(
    requests: list[ResourceRequest], nodes: list[Resources]
) -> tuple[list[Resources], list[tuple[ResourceRequest, int]], str]:
    """Return Ray's strategy too. GPUs fill a node, and so spill over by themselves. Cores have to be spread."""
    pair = requests[:2]
    can_pair = len(pair) == 2 and all(one.count and one.gpus % 1 == 0 for one in pair)
    if len(nodes) > 1 and can_pair and pair[0].resource == pair[1].resource:
        bundles, actors = side_by_side(requests)
        if fits(bundles, nodes):
            return bundles, actors, "PACK" if pair[0].gpus else "SPREAD"
    return *bundles_for(requests), "PACK"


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
    bundles, actors, strategy = _choose_bundles(requests, nodes)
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
