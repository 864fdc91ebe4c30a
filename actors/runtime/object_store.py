"""Check that the captures in flight fit in each node's object store, so that Ray spills none to disk."""

import math

from actors.runtime.capacity import present_nodes
from actors.runtime.placement import Placement
from actors.runtime.resources import ResourceRequest, Resources, bundles_for, fits
from pipeline.errors import require

SPILL_THRESHOLD = 0.8  # Ray's
STORE = "object_store_memory"


def check_store(batch_bytes: int, window: int, *roles: list[Placement]) -> float:
    """Refuse a store too small for what its node's actors capture or train on. Return the fewest spare bytes."""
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
        f"The target's states on their way to the trainers take up to {held} micro-batches of "
        f"{batch_bytes / 1e9:.2f} GB, "
        f"{held * batch_bytes / 1e9:.2f} GB in all, but a node's object store has {store_bytes / 1e9:.2f} GB and "
        f"spills to disk past {SPILL_THRESHOLD:.0%} of that. Lower cluster.window or train.row_tokens, or enlarge the "
        "store (cluster.store_gb, or ray start --object-store-memory, and /dev/shm).",
    )
