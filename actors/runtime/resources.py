"""What actors ask of a cluster, and whether that fits on given nodes. Nothing here calls Ray."""

from collections import Counter
from dataclasses import dataclass

from pipeline.errors import require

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
        text = f"{self.count} {self.role.removesuffix('s') if self.count == 1 else self.role}"
        if self.gpus:
            text += f" with {self.gpus:g} GPU{'s' * (self.gpus > 1)}{' each' * (self.count > 1)}"
        if self.resource:
            text += f" on nodes with the resource '{self.resource}'"
        return text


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
        f"{[int(node.get('GPU', 0)) for node in present]} GPUs. Add nodes, or lower cluster.trainers, "
        "cluster.capturers or target.tensor_parallel.",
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
    """Like `bundles_for`, but each bundle holds actors of both of the first two roles, so they share a node."""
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


def choose_bundles(
    requests: list[ResourceRequest], nodes: list[Resources]
) -> tuple[list[Resources], list[tuple[ResourceRequest, int]], str]:
    """Return the bundles, each actor's bundle, and Ray's strategy for placing them.

    Actors with GPUs are packed, since they move on to the next node once one is full. Others have to be spread.
    """
    pair = requests[:2]
    can_pair = len(pair) == 2 and all(one.count and one.gpus % 1 == 0 for one in pair)
    if len(nodes) > 1 and can_pair and pair[0].resource == pair[1].resource:
        bundles, actors = side_by_side(requests)
        if fits(bundles, nodes):
            return bundles, actors, "PACK" if pair[0].gpus else "SPREAD"
    return *bundles_for(requests), "PACK"
