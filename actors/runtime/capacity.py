"""Ask Ray which nodes and GPUs the cluster has, which it could add, and which are free."""

import time

import ray
from ray._private.state import state as cluster_state

from actors.runtime.resources import Resources

MOST_NODES = 4096  # of a kind that an autoscaler may add without limit
REPORT_SECONDS = 5  # at most, as a busy cluster's reports may never catch up


def present_nodes() -> dict[str, Resources]:
    """Return each living node's resources by its id. Draining nodes are left out, as Ray starts nothing there."""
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
    """Count the GPUs that the cluster has, or that its autoscaler can get."""
    return max(present_gpus(), int(sum(node.get("GPU", 0) for node in autoscaled_nodes())))


def present_gpus() -> int:
    return int(sum(node.get("GPU", 0) for node in present_nodes().values()))


def free_places(gpus_each: int, resource: str | None) -> int:
    """Count how many actors of this size the free GPUs have room for."""
    deadline = time.monotonic() + REPORT_SECONDS
    while not _reports_are_current() and time.monotonic() < deadline:
        time.sleep(0.05)
    free = cluster_state.available_resources_per_node()
    nodes = [name for name, resources in present_nodes().items() if resource is None or resource in resources]
    return sum(int(free.get(name, {}).get("GPU", 0)) // gpus_each for name in nodes)


def _reports_are_current() -> bool:
    """Ray knows what is free from the nodes' reports, in which a GPU that was just released still looks taken.

    A report has a resource named bundle_group_..._<id> for each placement group that the node holds.
    """
    granted = {name for name, group in ray.util.placement_group_table().items() if group["state"] == "CREATED"}
    return granted == {name.rpartition("_")[2] for name in ray.cluster_resources() if name.startswith("bundle_group_")}


def single_node() -> bool:
    return len(present_nodes()) == 1
