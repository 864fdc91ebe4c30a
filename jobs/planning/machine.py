"""The hardware that a plan is for."""

import shutil
from dataclasses import dataclass, replace
from functools import partial

import torch

from actors.runtime.gpus import Gpu, check_bf16, visible_gpus
from actors.runtime.nodes import Nodes, nodes_at_hand
from actors.runtime.object_store import STORE
from actors.runtime.processor import timed_processor
from actors.runtime.resources import check_resources
from jobs.config.schema import ClusterSettings, PlanSettings
from jobs.planning.cards import CARDS, Card, card_of, listed_card
from jobs.resolving.layout import one_of_each
from pipeline.errors import UserError, require

GPUS_A_NODE = 8
ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Machine:
    card: Card  # without GPUs: one core of the processor, and all of its memory
    gpus: int
    gpus_a_node: int = GPUS_A_NODE
    store_bytes: float | None = None  # the most that Ray's object store can have on a node, where that is known
    cores: int = 0
    dtype: str = "bfloat16"  # the user's, or else the quicker here
    remark: str | None = None  # what had to be assumed of the card
    nodes: Nodes | None = None  # unless the plan is for more than is at hand

    def describe(self) -> str:
        return f"{self.gpus} {self.card.name}" if self.gpus else f"{self.cores} CPU cores"


def find_machine(
    plan: PlanSettings, cluster: ClusterSettings, will_run: bool = False, prefers_bf16: bool = True
) -> Machine:
    """Look at the hardware for what the settings leave open. A job that `will_run` on it gets no more than it has."""
    require(cluster.device != "cpu" or not plan.gpus, "plan.gpus is set, and cluster.device is cpu. Unset one of them.")
    wants_cpu = plan.gpus == 0 or cluster.device == "cpu"
    names_card = bool(plan.gpu or plan.gpu_gb)
    local_gpus = 0 if wants_cpu else torch.cuda.device_count()
    if plan.gpus and names_card and plan.gpus != local_gpus and not will_run:
        return _described(plan)
    with nodes_at_hand(cluster.address, local_gpus) as nodes:
        if not wants_cpu:
            if found := _gpus_among(nodes, plan, cluster, will_run):
                return found
            if plan.gpus or names_card:
                return _described(plan)
        return _processor(nodes, cluster, cluster.dtype or ("auto" if prefers_bf16 else "float32"))


def _described(plan: PlanSettings) -> Machine:
    name = plan.gpu or ("GPU" if plan.gpu_gb else "h100")
    card, remark = card_of(name, plan.gpu_gb * 1e9 if plan.gpu_gb else _listed_memory(name))
    return Machine(card, plan.gpus or 1, remark=remark)


def _listed_memory(name: str) -> float:
    if card := listed_card(name):
        return card.memory
    raise UserError(
        f"The memory of these GPUs ({name}) is not known, and none is at hand to ask. "
        f"Set plan.gpu_gb to it, or plan.gpu to one of {', '.join(CARDS)}."
    )


def _gpus_among(every: Nodes, plan: PlanSettings, cluster: ClusterSettings, will_run: bool) -> Machine | None:
    """Count the GPUs that the cluster has, or else those that it can get. Where they differ, the smallest counts."""
    usable = every.open_to(*one_of_each(cluster, gpus_each=1))
    answers = (every if every.is_private else usable).ask(visible_gpus)  # which finds a driver that hides them
    nodes = list(usable.present.values()) or usable.possible
    if not nodes:
        return None
    if seen := [gpu for answer in answers for gpu in answer]:
        check_bf16(seen, cluster.dtype or "bfloat16")
        card, remark = _asked_card(min(seen, key=lambda gpu: gpu.memory), plan, will_run)
    else:
        labels = {name.removeprefix(ACCELERATOR) for node in nodes for name in node if name.startswith(ACCELERATOR)}
        card, remark = min((_labelled_card(one, plan) for one in labels or ["GPU"]), key=lambda one: one[0].memory)
    gpus = int(sum(node["GPU"] for node in nodes))
    machine = Machine(card, plan.gpus or gpus, remark=remark)
    if cluster.dtype == "float32":
        machine = replace(machine, dtype=cluster.dtype)
    if machine.gpus > gpus:
        return machine
    store = 0.9 * shutil.disk_usage("/dev/shm").free if every.is_private else min(one.get(STORE, 0) for one in nodes)
    return replace(machine, gpus_a_node=int(min(node["GPU"] for node in nodes)), store_bytes=store or None, nodes=every)


def _asked_card(gpu: Gpu, plan: PlanSettings, will_run: bool) -> tuple[Card, str | None]:
    other = listed_card(plan.gpu or gpu.name)
    memory: float = gpu.memory if other is None or other == listed_card(gpu.name) else other.memory
    if plan.gpu_gb:
        memory = plan.gpu_gb * 1e9
    return card_of(plan.gpu or gpu.name, min(memory, gpu.memory) if will_run else memory, None if plan.gpu else gpu)


def _labelled_card(label: str, plan: PlanSettings) -> tuple[Card, str | None]:
    """Go by Ray's name for the GPUs of a node that cannot be asked, such as one that an autoscaler has yet to add."""
    if plan.gpu or plan.gpu_gb:
        described = _described(replace(plan, gpu=plan.gpu or label))
        return described.card, described.remark
    memory = _listed_memory(label)
    if listed_card(label) == CARDS["a100"] and "80" not in label:  # Ray has one name for both sizes
        memory /= 2
    remark = f"No node could be asked about its {label}, so it is taken to have {memory / 1e9:.0f} GB (plan.gpu_gb)."
    return card_of(label, memory)[0], remark


def _processor(every: Nodes, cluster: ClusterSettings, dtype: str) -> Machine:
    """Where the nodes differ, the weakest counts."""
    roles = one_of_each(cluster, gpus_each=0)
    check_resources(roles, [*every.present.values(), *every.possible])
    nodes = every.open_to(*roles)
    remark = None
    if not nodes.present:
        nodes = Nodes({"this machine": nodes.possible[0] if nodes.possible else {"CPU": 1}})
        remark = "The cluster has no node for the job yet, so this machine's processor stands in."
    if dtype == "auto":
        dtype = "bfloat16" if nodes.have_bf16() else "float32"
    found = nodes.ask(partial(timed_processor, dtype))
    slowest = min(found, key=lambda one: one.flops)
    core = Card("cpu", min(one.memory for one in found), slowest.flops, slowest.bandwidth)
    cores = min(*(one.cores for one in found), *(int(node["CPU"]) for node in nodes.present.values()))
    return Machine(core, gpus=0, cores=max(1, cores), dtype=dtype, remark=remark, nodes=every)
