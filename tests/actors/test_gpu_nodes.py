"""What would go wrong on a node with GPUs. Ray is told of GPUs that are not there, so nothing runs on one."""

import json
import subprocess
import sys

import pytest

from pipeline.errors import UserError
from pipeline.files import cache_home
from tests import runs, tiny

WITH_TWO_GPUS = """
import json, os, pathlib, sys
from actors.runtime.actor import Actor
from actors.runtime.cluster import connected
from actors.runtime.gpus import Gpu
from actors.runtime.hardware import Hardware
from actors.runtime.placement import ResourceRequest, reserve
from jobs.cluster.places import reserve_places
from jobs.planning import machine
from jobs.resolving.layout import resolve_layout
from pipeline.errors import UserError
from tests import runs, tiny

class Seen:
    def __init__(self, hardware):
        pass

    def look(self):
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        pathlib.Path(cache_dir(), "kernel").touch()
        return os.environ.get("CUDA_VISIBLE_DEVICES"), cache_dir()

def as_cuda_would():
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return [] if is_hidden else [Gpu("NVIDIA A100-SXM4-40GB", 42_285_268_992, (8, 0), 108)] * 2

def planned_for():
    joining = runs.settings("cluster.address=auto")
    found = machine.find_machine(joining.plan, joining.cluster)
    return found.gpus, found.card.name, found.card.memory

settings = runs.settings("cluster.device=cuda", "cluster.max_restarts=0")
tiny.spec()  # which imports Inductor, as a job does
with connected("local", store_gb=0.2):
    with reserve([ResourceRequest("trainers", 2, 1)], Hardware("cuda", "bfloat16", 1), 20) as places:
        actors = [Actor(place, Seen) for place in places["trainers"]]
        seen = [call.result() for call in [actor.call(Seen.look) for actor in actors]]
        by_label = planned_for()
        machine.visible_gpus = as_cuda_would
        by_asking = planned_for()
    try:
        with reserve_places(resolve_layout(settings, 2, trains=True), settings, pathlib.Path(sys.argv[1])):
            refusal = None
    except UserError as error:
        refusal = str(error)
print(json.dumps({"seen": seen, "refusal": refusal, "by_label": by_label, "by_asking": by_asking}))
"""
WITH_CUDA_13 = """
import sys, torch
from jobs.launch.cli import main
torch.version.cuda = "13.0"
main()
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    environment = runs.user_environment(
        RAY_OVERRIDE_RESOURCES='{"GPU": 2, "accelerator_type:GeForce-RTX-4090": 1}',
        RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1",
        CC=str(folder / "no-compiler"),
    )
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    command = [sys.executable, "-c", WITH_TWO_GPUS, folder]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tiny.ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.system
def test_each_actor_takes_its_own_gpu_though_ray_is_told_to_leave_that(node):
    assert sorted(gpu for gpu, _ in node["seen"]) == ["0", "1"]


@pytest.mark.system
def test_a_node_whose_gpus_are_busy_is_asked_for_its_card(node):
    assert node["by_asking"] == [2, "a100", 42_285_268_992]
    assert node["by_label"] == [2, "rtx4090", 24_080 * 2**20]


@pytest.mark.system
def test_compiled_kernels_outlast_a_private_cluster(node):
    assert {folder for _, folder in node["seen"]} == {str(cache_home() / "kernels")}
    assert (cache_home() / "kernels" / "kernel").exists()


@pytest.mark.system
def test_a_missing_compiler_is_refused_before_any_model_is_loaded(node):
    assert "has no C compiler" in node["refusal"]
    assert "build-essential" in node["refusal"]


def test_small_heads_are_refused_before_the_cluster_starts(chats, tmp_path):
    with pytest.raises(UserError, match=r"heads of 8.* drafter\.head_dim=16"):
        runs.job("train", tmp_path, chats, "cluster.device=cuda", "drafter.head_dim=8")
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_driver_that_is_older_than_torchs_cuda_gets_one_message(command, chats, tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    arguments = runs.arguments(command, tmp_path / "run", chats, "cluster.device=auto")
    result = subprocess.run(
        [sys.executable, "-c", WITH_CUDA_13, command, *arguments],
        capture_output=True,
        text=True,
        env=runs.user_environment(LD_LIBRARY_PATH=str(tmp_path)),
        cwd=tiny.ROOT,
    )
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "built for CUDA 13, and the NVIDIA driver there runs CUDA 12 at most" in message
    assert "release 580 or later" in message
