"""Private clusters of several nodes, each in a process of its own, since this one has the shared cluster."""

import json
import subprocess
import sys

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.system
TWO_NODES = """
import json, pathlib, sys
from benchmarks.locality import measure
print(json.dumps(measure(pathlib.Path(sys.argv[1]), 2, sys.argv[2:])))
"""
# An autoscaler reports what it may add. Here the node comes once the job says that it waits.
AUTOSCALED = """
import contextlib, json, ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
from actors.runtime.cluster import connected
from actors.runtime.hardware import Hardware
from actors.runtime.placement import ResourceRequest, cluster_gpus, free_places, reserve
from benchmarks.locality import extra_node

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
print(json.dumps([before, said, nodes]))
"""


def last_line_of(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=runs.user_environment(), cwd=tiny.ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_captures_stay_on_their_node_and_the_weights_are_one_nodes(chats, tmp_path):
    figures = last_line_of(TWO_NODES, tmp_path, f"target.path={tiny.TARGET}", f"data.path={chats}")
    assert (figures["nodes_used"], figures["local_share"]) == (2, 1)
    assert figures["weights_difference"] < 1e-4


def test_an_autoscaler_is_waited_for_and_each_node_gets_both_roles():
    before, (said, *_), nodes = last_line_of(AUTOSCALED)
    assert before == [8, 0]
    assert "needs 8 GPUs" in said
    assert len(set(nodes["capturers"])) == 2
    assert nodes["trainers"] == sorted(nodes["capturers"] * 2)
