import pytest

from actors.runtime.hardware import Hardware
from actors.runtime.placement import ResourceRequest, bundles_for, check_store, fits, reserve
from pipeline.errors import UserError


def test_a_cluster_without_the_gpus_says_so_with_the_numbers(cluster):
    requests = [ResourceRequest("capturers", 30, 2), ResourceRequest("trainers", 4, 1)]
    message = r"needs 64 GPUs \(30 capturers with 2 GPUs each, 4 trainers .* have \[\d+\] GPUs"
    with pytest.raises(UserError, match=message), reserve(requests, Hardware("cuda", "bfloat16", 1), 600):
        pass


def test_a_store_that_is_too_small_says_so_with_the_numbers(cluster):
    check_store(190_000_000, 4)
    with pytest.raises(
        UserError, match=r"6 micro-batches of 0\.20 GB, 1\.20 GB in all, .* has 1\.00 GB .* Lower cluster\.window"
    ):
        check_store(200_000_000, 6)


def test_an_engines_gpus_stay_on_one_node():
    bundles, _ = bundles_for([ResourceRequest("capturers", 2, 4), ResourceRequest("trainers", 4, 1)])
    assert [bundle["GPU"] for bundle in bundles] == [4, 4, 1, 1, 1, 1]
    assert fits(bundles, [{"CPU": 8, "GPU": 6}, {"CPU": 8, "GPU": 6}])
    assert not fits(bundles, [{"CPU": 8, "GPU": 6}, {"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 3}])


def test_actors_that_share_a_gpu_share_a_bundle():
    bundles, places = bundles_for([ResourceRequest("capturers", 1, 0.5), ResourceRequest("trainers", 1, 0.5)])
    assert [bundle["GPU"] for bundle in bundles] == [1]
    assert [(bundle, request.gpus) for request, bundle in places] == [(0, 0.5), (0, 0.5)]
