"""Reserve room for every actor before any starts, and say at once when the cluster is too small."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from pipeline.errors import require

SPILL_THRESHOLD = 0.8  # Ray's
TOKEN_AMOUNT = 0.01  # actors ask for almost no CPU, so that a small machine can hold them all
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
        text = f"{self.count} {self.role}"
        if self.gpus:
            text += f" with {self.gpus:g} GPUs each"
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


def _nodes() -> list[Resources]:
    return [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def cluster_gpus() -> int:
    return int(sum(node.get("GPU", 0) for node in _nodes()))


def threads_each(busy_actors: int) -> int:
    """Share the cores out. Matrix products slow down several times over when their threads have to take turns."""
    cores = int(max(node.get("CPU", 1) for node in _nodes()))
    return max(1, cores // busy_actors)


def single_node() -> bool:
    return len(_nodes()) == 1


def check_store(batch_bytes: int, window: int) -> None:
    smallest = min(node.get("object_store_memory", 0) for node in _nodes())
    needed = window * batch_bytes
    require(
        needed <= SPILL_THRESHOLD * smallest,
        f"The stream holds up to {window} micro-batches of {batch_bytes / 1e9:.2f} GB, {needed / 1e9:.2f} GB in all, "
        f"but a node's object store has {smallest / 1e9:.2f} GB and spills to disk past {SPILL_THRESHOLD:.0%} of that. "
        "Lower cluster.window or train.row_tokens, or enlarge the "
        "store (cluster.store_gb, or ray start --object-store-memory, and /dev/shm).",
    )


def fits(bundles: list[Resources], nodes: list[Resources]) -> bool:
    """Place the most demanding bundles first, each on the first node with room."""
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


@contextmanager
def reserve(
    requests: list[ResourceRequest],
    hardware: Hardware,
    wait_seconds: float,
    new_log: Callable[[str], Log] = lambda name: Log(),
) -> Iterator[dict[str, list[Placement]]]:
    """Yield the placements by role."""
    bundles, actors = bundles_for(requests)
    gpus = sum(bundle.get("GPU", 0) for bundle in bundles)
    asked = ", ".join(request.describe() for request in requests if request.count)
    needs = f"The job needs {gpus:g} GPUs ({asked})" if gpus else f"The job needs {asked}"
    require(
        fits(bundles, _nodes()),
        f"{needs}, and that does not fit the cluster's nodes, which have "
        f"{[int(node.get('GPU', 0)) for node in _nodes()]} GPUs. Add nodes, or ask for less under cluster.*.",
    )
    group = placement_group(bundles, strategy="PACK")
    logs = []
    try:
        require(
            group.wait(wait_seconds),
            f"{needs}, but other jobs leave only {ray.available_resources().get('GPU', 0):g} GPUs free. "
            "Run it later, or raise cluster.wait_seconds to queue.",
        )
        placements: dict[str, list[Placement]] = {request.role: [] for request in requests}
        for request, bundle in actors:
            own = placements[request.role]
            log = new_log(f"{request.role.removesuffix('s')}-{len(own)}")
            logs.append(log)
            own.append(Placement(group, bundle, request.gpus, replace(hardware, log=log)))
        yield placements
    finally:
        for log in logs:
            log.hide_secrets()
        remove_placement_group(group)
