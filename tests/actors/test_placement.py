import json
import signal
import time

import pytest
import ray
from ray.experimental.internal_kv import _internal_kv_put

from actors.locality import Router
from actors.runtime import turns
from actors.runtime.capacity import present_nodes
from actors.runtime.hardware import Hardware
from actors.runtime.interrupts import interruptible, stop_requested
from actors.runtime.nodes import Nodes
from actors.runtime.object_store import check_store
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest, bundles_for, fits, side_by_side
from jobs.planning import timekeeper
from pipeline.errors import UserError

CPU = Hardware("cpu", "float32", 1)
ONE = [ResourceRequest("capturers", 1, 0)]


@pytest.fixture
def other_job(cluster, monkeypatch):
    """It holds every core."""
    monkeypatch.setattr(turns, "NOTICE_SECONDS", 0)
    group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert group.wait(30)
    yield group
    ray.util.remove_placement_group(group)


def waiting_groups():
    return [one for one in ray.util.placement_group_table().values() if one["state"] == "PENDING"]


def test_a_job_waits_its_turn_says_so_and_does_not_spend_its_hours(other_job):
    said = []

    def say(message):
        said.append(message)
        if len(said) == 2:
            ray.util.remove_placement_group(other_job)

    began, by_the_plan = time.monotonic(), timekeeper._now()
    with reserve(ONE, CPU, None, say=say) as placements:
        assert len(placements["capturers"]) == 1
    assert all("needs room for 1 capturer, and the cluster has 0 of its" in message for message in said[:2])
    assert (time.monotonic() - began) - (timekeeper._now() - by_the_plan) > 1.9


def test_a_job_that_waits_can_be_stopped_or_give_up_and_leaves_the_queue(other_job):
    stopping = reserve(ONE, CPU, None, say=lambda message: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt), interruptible(), stopping:
        pass
    stop_requested.clear()
    with pytest.raises(UserError, match=r"CPU free\. Run it later"), reserve(ONE, CPU, 0.1):
        pass
    assert waiting_groups() == []


def test_a_job_does_not_wait_for_what_its_own_driver_holds(other_job, monkeypatch):
    _internal_kv_put("_ray_internal_job_info_mine", json.dumps({"entrypoint_num_cpus": 1}), namespace="job")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "mine"}}))
    with pytest.raises(UserError, match="an --entrypoint option"), reserve(ONE, CPU, 10):
        pass


def test_a_cluster_without_the_gpus_says_so_with_the_numbers(cluster):
    requests = [ResourceRequest("capturers", 30, 2), ResourceRequest("trainers", 4, 1)]
    message = r"needs 64 GPUs \(30 capturers with 2 GPUs each, 4 trainers .* have \[\d+\] GPUs"
    with pytest.raises(UserError, match=message), reserve(requests, Hardware("cuda", "bfloat16", 1), 600):
        pass


def test_a_store_that_is_too_small_says_so_with_the_numbers(cluster):
    with reserve([ResourceRequest("capturers", 1, 0)], Hardware("cpu", "float32", 1), 20) as placements:
        assert check_store(190_000_000, 4, placements["capturers"]) == pytest.approx(40e6, rel=0.1)
        message = r"6 micro-batches of 0\.20 GB, 1\.20 GB in all, .* has 1\.00 GB .* Lower cluster\.window"
        with pytest.raises(UserError, match=message):
            check_store(200_000_000, 6, placements["capturers"])


def test_capturers_and_trainers_share_bundles_and_so_nodes():
    requests = [ResourceRequest("capturers", 3, 2), ResourceRequest("trainers", 7, 1), ResourceRequest("others", 1, 1)]
    bundles, actors = side_by_side(requests)
    assert [bundle["GPU"] for bundle in bundles] == [5, 4, 4, 1]
    assert [bundle for _, bundle in actors] == [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 3]


@pytest.mark.parametrize(
    ("capturers", "trainers", "local"), [("aabb", "ab", 1), ("aaaabbb", "aaaabbbb", 13 / 14), ("aa", "bb", 0)]
)
def test_captures_stay_on_their_node_as_far_as_even_work_allows(capturers, trainers, local):
    router = Router(list(capturers), list(trainers))
    routes = [(router.node_for(rank), node) for _ in range(70) for rank, node in enumerate(trainers)]
    assert sum(source == node for source, node in routes) / len(routes) == pytest.approx(local)
    for node in set(capturers):
        share = sum(source == node for source, _ in routes) / len(routes)
        assert share == pytest.approx(capturers.count(node) / len(capturers))


def test_an_engines_gpus_stay_on_one_node():
    bundles, _ = bundles_for([ResourceRequest("capturers", 2, 4), ResourceRequest("trainers", 4, 1)])
    assert [bundle["GPU"] for bundle in bundles] == [4, 4, 1, 1, 1, 1]
    assert fits(bundles, [{"CPU": 8, "GPU": 6}, {"CPU": 8, "GPU": 6}])
    assert not fits(bundles, [{"CPU": 8, "GPU": 6}, {"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 3}])


def test_actors_that_share_a_gpu_share_a_bundle():
    bundles, places = bundles_for([ResourceRequest("capturers", 1, 0.5), ResourceRequest("trainers", 1, 0.5)])
    assert [bundle["GPU"] for bundle in bundles] == [1]
    assert [(bundle, request.gpus) for request, bundle in places] == [(0, 0.5), (0, 0.5)]


def test_a_node_that_was_lost_a_moment_ago_is_passed_over(cluster):
    lost = {ray.NodeID.from_random().hex(): {"CPU": 1}}
    assert Nodes(lost | present_nodes(), is_private=False).ask(lambda: "here") == ["here"]
    with pytest.raises(UserError, match="could not be asked"):
        Nodes(lost, is_private=False).ask(lambda: "here")
