"""A private cluster of several nodes, in a process of its own, since this one has the shared cluster."""

import json
import subprocess
import sys

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.system
# An autoscaler reports what it may add. Here the node comes once the job says that it waits.
AUTOSCALED = """
import contextlib, json, time, ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION, ClusterConfig, NodeGroupConfig
from actors.runtime.capacity import cluster_gpus, free_places
from actors.runtime.cluster import connected
from actors.runtime.draining import NodeDrained, check_places
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest
from benchmarks.locality import extra_node
from jobs.cluster.moving import room_after_a_drain

def outcome(requests, drained):
    try:
        with room_after_a_drain(requests, 1), reserve(requests, Hardware("cuda", "bfloat16", 0), 60) as places:
            (own,) = places["trainers"]
            ray._private.worker.global_worker.gcs_client.drain_node(drained(own), DRAIN_NODE_REASON_PREEMPTION, "", 0)
            for _ in range(30):
                time.sleep(0.1)
                check_places([own])
            return "stayed"
    except KeyboardInterrupt as stop:
        return "moves" if isinstance(stop, NodeDrained) else "stops"

with connected("local", store_gb=0.2), contextlib.ExitStack() as stack:
    config = ClusterConfig(node_group_configs=[NodeGroupConfig(resources={"CPU": 1, "GPU": 4}, max_count=2)])
    ray._private.worker.global_worker.gcs_client.report_cluster_config(config.SerializeToString())
    before = [cluster_gpus(), free_places(1, None)]
    said = []
    def scale(message):
        said.append(message)
        for _ in range(2 if len(said) == 1 else 0):
            stack.enter_context(extra_node(gpus=4))
    requests = [ResourceRequest("capturers", 2, 2), ResourceRequest("trainers", 4, 1)]
    with reserve(requests, Hardware("cuda", "bfloat16", 0), 0.1, say=scale) as places:
        nodes = {role: sorted(place.node for place in own) for role, own in places.items()}

    # Without an autoscaler, and with another job on a node, which so stays while it drains.
    ray._private.worker.global_worker.gcs_client.report_cluster_config(ClusterConfig().SerializeToString())
    whole_node = [ResourceRequest("trainers", 1, 4)]
    (other,) = stack.enter_context(reserve(whole_node, Hardware("cuda", "bfloat16", 0), 60))["trainers"]
    outcomes = [outcome(whole_node, lambda own: other.node)]
    stack.enter_context(extra_node(gpus=4))
    outcomes += [outcome(whole_node, lambda own: own.node) for _ in range(2)]
print(json.dumps(outcomes))
print(json.dumps([before, said, nodes]))
"""


@pytest.fixture(scope="module")
def printed():
    command = [sys.executable, "-c", AUTOSCALED]
    result = subprocess.run(command, capture_output=True, text=True, env=runs.user_environment(), cwd=tiny.ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_a_job_leaves_only_its_own_draining_nodes_and_stops_if_no_room_comes(printed):
    assert json.loads(printed.stdout.splitlines()[-2]) == ["stayed", "moves", "stops"]
    assert printed.stdout.count("Waiting up to cluster.timeout") == 1
    assert "on which this job runs, and no other has taken its place" in printed.stderr


def test_an_autoscaler_is_waited_for_and_each_node_gets_both_roles(printed):
    before, (said, *_), nodes = json.loads(printed.stdout.splitlines()[-1])
    assert before == [8, 0]
    assert "needs 8 GPUs" in said
    assert len(set(nodes["capturers"])) == 2
    assert nodes["trainers"] == sorted(nodes["capturers"] * 2)
