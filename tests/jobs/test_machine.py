"""The hardware that a plan finds. CUDA's answers are made up, as there is no GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from actors.runtime import processor
from actors.runtime.nodes import Nodes
from jobs.cluster.places import gpus_at_hand
from jobs.launch import cli
from jobs.planning import machine
from jobs.planning.cards import CARDS, MIB, listed_card
from jobs.resolving.layout import resolve_layout
from pipeline.errors import UserError
from tests import runs, tiny
from tests.configs import save_config

A100_40 = ("NVIDIA A100-SXM4-40GB", 40_326, 8, 0, 108)
H100 = ("NVIDIA H100 80GB HBM3", 81_090, 9, 0, 132)
A1000 = ("NVIDIA RTX A1000", 7_800, 8, 6, 18)
T4 = ("Tesla T4", 14_931, 7, 5, 40)


def found(*overrides, will_run=False):
    settings = runs.settings(*overrides, command="plan")
    return machine.find_machine(settings.plan, settings.cluster, will_run)


@pytest.fixture
def install(monkeypatch):
    def install(*gpus):
        properties = [
            SimpleNamespace(name=name, total_memory=size * MIB, major=major, minor=minor, multi_processor_count=count)
            for name, size, major, minor, count in gpus
        ]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)

    return install


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("GeForce-RTX-4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_card_is_known_by_whole_words(name, listed):
    assert listed_card(name) == CARDS.get(listed)


def test_the_smallest_card_at_hand_counts_with_its_own_memory(install):
    install(H100, A100_40)
    for overrides in ((), ("plan.gpus=2", "plan.gpu=a100")):
        card = found(*overrides).card
        assert (card.name, card.memory, card.flops) == ("a100", 40_326 * MIB, 312e12)
    assert (found().gpus, found().remark) == (2, None)
    assert found("plan.gpu=h200").card == CARDS["h200"]
    assert found("plan.gpus=1", "plan.gpu=h200", will_run=True).card.memory == 40_326 * MIB


def test_a_card_that_is_not_listed_is_planned_for_and_its_stand_in_is_named(install):
    install(A1000)
    small = found()
    assert (small.card.name, small.card.memory) == ("NVIDIA RTX A1000", 7_800 * MIB)
    assert 10e12 < small.card.flops < 30e12
    assert "rtx4090, scaled from 128 multiprocessors to 18" in small.remark


@pytest.mark.parametrize(("gb", "fits"), [(96, True), (8, False)])
def test_a_card_that_is_neither_listed_nor_at_hand_goes_by_its_memory(gb, fits, tmp_path):
    given = [f"target.path={save_config('qwen3-8b', tmp_path / 'target')}", f"output_dir={tmp_path}", "plan.gpus=2"]
    with pytest.raises(UserError, match=r"\(pro6000\) is not known.* Set plan\.gpu_gb"):
        cli.run("plan", [*given, "plan.gpu=pro6000"])
    cli.run("plan", [*given, "plan.gpu=pro6000", f"plan.gpu_gb={gb}"])
    assert f'"fits": {str(fits).lower()}' in (tmp_path / "plan.json").read_text()


@pytest.mark.parametrize("command", ["plan", "build", "train"])
def test_a_gpu_without_bf16_is_refused_first(command, install, chats, tmp_path):
    install(T4)
    own = ("cluster.device=auto", "drafter.head_dim=16")
    with pytest.raises(UserError, match=r"T4 has compute capability 7\.5"):
        runs.job(command, tmp_path, chats, *own)
    assert found("cluster.dtype=float32").dtype == "float32"


def test_nodes_that_are_yet_to_come_go_by_their_labels_and_resources(monkeypatch):
    def group(label, gpus, **more):
        return {"CPU": 8, "GPU": gpus, f"accelerator_type:{label}": 1, **more}

    nodes = Nodes({}, [group("H100", 8, big=1), group("A100", 4)], is_private=False)
    monkeypatch.setattr(machine, "nodes_at_hand", lambda *_: nullcontext(nodes))
    both = found()
    assert (both.gpus, both.gpus_a_node, both.card.name, round(both.card.memory / 2**30)) == (12, 4, "a100", 40)
    assert "No node could be asked" in both.remark
    big = found("cluster.trainer_resource=big", "cluster.capturer_resource=big")
    assert (big.gpus, big.card) == (8, CARDS["h100"])


@pytest.mark.parametrize(
    ("instructions", "dtype"), [("avx2", "float32"), ("avx512_bf16", "bfloat16"), ("bf16", "bfloat16")]
)
def test_the_recipe_and_the_plan_choose_by_the_processor(instructions, dtype, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    assert resolve_layout(runs.settings("experiment=gsm8k_cpu"), gpus=0).dtype == dtype
    assert resolve_layout(runs.settings(), gpus=0).dtype == "float32"
    assert found("cluster.device=cpu").dtype == dtype
    assert found("cluster.device=cpu", "cluster.dtype=float32").dtype == "float32"
    assert capsys.readouterr().err == ""
    with gpus_at_hand(runs.settings("cluster.device=cpu", "cluster.dtype=bfloat16")):
        assert ("no bf16 instructions" in capsys.readouterr().err) == (dtype == "float32")


def test_a_run_keeps_its_dtype_on_another_processor(cluster, chats, tmp_path, monkeypatch, capsys):
    own = ("cluster.dtype=auto", "train.steps=1")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    runs.job("train", tmp_path, chats, *own)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert runs.opened_run(*runs.arguments("train", tmp_path, chats, *own)).job.layout.dtype == "bfloat16"
    assert "keeps the dtype that it began with" in capsys.readouterr().err


def test_a_containers_limits_count(monkeypatch):
    monkeypatch.setattr(processor, "get_system_memory", lambda: 3 * 10**9)
    monkeypatch.setattr(processor, "get_num_cpus", lambda **_: 1)
    monkeypatch.setattr(machine, "timed_processor", processor.timed_processor.__wrapped__)
    limited = found("cluster.device=cpu", f"target.path={tiny.TARGET}")
    assert (limited.cores, limited.card.memory) == (1, 3 * 10**9)


def test_the_processor_of_a_joined_cluster_is_its_nodes(cluster, monkeypatch):
    monkeypatch.setattr(processor, "get_system_memory", lambda: 1)  # in the driver only
    monkeypatch.setattr(processor, "TIMED_SECONDS", None)
    assert found("cluster.address=auto", "cluster.dtype=float32").card.memory > 10**9
