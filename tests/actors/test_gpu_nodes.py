"""What would go wrong on a node with GPUs. Ray is told of GPUs that are not there, so nothing runs on one."""

import json
import socket
import subprocess
import sys

import pytest
import torch

from pipeline.errors import UserError
from pipeline.files import cache_home
from tests import runs, tiny

WITH_TWO_GPUS = """
import contextlib, io, json, os, pathlib, sys
from actors.runtime.actor import Actor
from actors.runtime.cluster import connected
from actors.runtime.gpus import Gpu
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest
from jobs.cluster import places as jobs_places
from jobs.cluster.places import gpus_at_hand, reserve_places
from jobs.planning import machine
from jobs.resolving.layout import resolve_layout
from jobs.training.checks import warn_of_idle_gpus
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

def taken(*overrides, trains=False):
    own = runs.settings("cluster.address=auto", *overrides)
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        with gpus_at_hand(own) as gpus:
            layout = resolve_layout(own, gpus, trains)
            with reserve_places(layout, own, pathlib.Path(sys.argv[1]), every_gpu=not trains) as places:
                warn_of_idle_gpus(places.layout)
    return said.getvalue()

def beside(gpus, *overrides, trains=False):
    with contextlib.ExitStack() as other:
        other.enter_context(reserve([ResourceRequest("others", 1, gpus)], Hardware("cuda", "bfloat16", 1), 20))
        jobs_places.say = lambda message: (print(message), "free. Waiting" in message and other.close())
        return taken(*overrides, trains=trains)

def just_released():
    one, hardware = [ResourceRequest("capturers", 1, 1)], Hardware("cuda", "bfloat16", 1)
    with reserve(one, hardware, 20):
        pass
    with reserve(one, hardware, 20, spare=1) as places:
        return len(places["capturers"])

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
    jobs_places._check_nodes = lambda *_: None  # which would find no GPU
    shares = {
        "all": taken(),
        "held": taken("plan.gpus=1"),
        "none": taken("plan.gpus=0"),
        "training held": taken("plan.gpus=1", trains=True),
        "training alone": taken("cluster.share_gpu=true", trains=True),
        "training beside": beside(1, "cluster.share_gpu=true", trains=True),
        "beside": beside(1),
        "after": beside(2),
        "just released": [just_released() for _ in range(5)],
    }
print(json.dumps({"seen": seen, "refusal": refusal, "by_label": by_label, "by_asking": by_asking, **shares}))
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


@pytest.mark.system
def test_a_job_says_which_gpus_it_takes_and_is_held_to_fewer(node):
    assert node["all"].startswith(f"The job takes 2 GPUs (2 capturers with 1 GPU each): 2 on {socket.gethostname()}.")
    assert [node[case].partition(" (")[0] for case in ("held", "training held", "beside")] == [
        "The job takes 1 GPU"
    ] * 3
    assert node["none"] == ""


@pytest.mark.system
def test_answering_that_has_waited_takes_all_that_came_free(node):
    assert "the cluster has 0 of its 2 GPU free. Waiting for its turn" in node["after"]
    assert "The job takes 2 GPUs" in node["after"]


@pytest.mark.system
def test_a_gpu_that_was_released_a_moment_ago_counts_as_free(node):
    assert node["just released"] == [2] * 5


@pytest.mark.system
def test_idle_gpus_are_mentioned_only_if_no_limit_and_no_other_job_explains_them(node):
    assert "uses 1 of the cluster's 2 GPUs" in node["training alone"]
    assert "idle" not in node["training held"] + node["training beside"]


@pytest.mark.parametrize("command", ["train", "regenerate"])
def test_a_layout_beyond_the_limit_is_refused_before_the_cluster_starts(command, chats, tmp_path):
    own = ("cluster.device=cuda", "drafter.head_dim=16", "cluster.capturers=3", "plan.gpus=2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"3 capturers.* holds it to 2"):
        patch.setattr(torch.cuda, "device_count", lambda: 8)
        runs.job(command, tmp_path, chats, *own)
    assert not (tmp_path / "logs").exists()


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
