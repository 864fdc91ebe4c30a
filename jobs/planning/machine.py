"""The hardware that a plan is for."""

import os
import shutil
import time
from dataclasses import dataclass, replace
from functools import cache

import psutil
import torch

from actors.runtime.cluster import cluster_address, connected
from actors.runtime.gpus import check_driver
from actors.runtime.placement import gpu_nodes
from jobs.config.schema import ClusterSettings, PlanSettings
from pipeline.errors import UserError, require
from pipeline.target.cpu_products import frozen_linear

GPUS_A_NODE = 8
ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  # bytes
    flops: float  # dense bf16, as published
    bandwidth: float  # bytes a second


CARDS = {
    card.name: card
    for card in (
        Card("h100", 80e9, 989e12, 3.35e12),
        Card("h200", 141e9, 989e12, 4.8e12),
        Card("b200", 180e9, 2250e12, 8e12),
        Card("a100", 80e9, 312e12, 2e12),
        Card("l40s", 48e9, 362e12, 0.864e12),
        Card("rtx4090", 24e9, 165e12, 1e12),
    )
}


@dataclass(frozen=True)
class Machine:
    card: Card  # without GPUs: one core of this processor, and all of its memory
    gpus: int
    gpus_a_node: int = GPUS_A_NODE
    store_bytes: float | None = None  # the most that Ray's object store can have on a node, where that is known
    cores: int = 0

    def describe(self) -> str:
        return f"{self.gpus} {self.card.name}" if self.gpus else f"{self.cores} CPU cores"


def find_machine(plan: PlanSettings, cluster: ClusterSettings) -> Machine:
    """Look at the cluster or this machine only for what the settings leave open."""
    require(cluster.device != "cpu" or not plan.gpus, "plan.gpus is set, and cluster.device is cpu. Unset one of them.")
    if plan.gpus == 0 or cluster.device == "cpu":
        return _processor()
    if plan.gpus and plan.gpu and plan.gpus != torch.cuda.device_count():
        return Machine(CARDS[plan.gpu], plan.gpus)
    found = _gpus_at_hand(plan, cluster)
    if found is not None:
        if plan.gpus is not None and plan.gpus > found.gpus:
            return Machine(found.card, plan.gpus)
        return replace(found, gpus=plan.gpus or found.gpus)
    if plan.gpus or plan.gpu:
        return Machine(CARDS[plan.gpu or "h100"], plan.gpus or 1)
    return _processor()


def _gpus_at_hand(plan: PlanSettings, cluster: ClusterSettings) -> Machine | None:
    if cluster_address(cluster.address) is None:
        check_driver()
        count = torch.cuda.device_count()
        if count == 0:
            return None
        properties = torch.cuda.get_device_properties(0)
        card = _card_called(plan.gpu or properties.name)
        card = replace(card, memory=min(card.memory, properties.total_memory))  # an A100 may have half
        return Machine(card, count, gpus_a_node=count, store_bytes=0.9 * shutil.disk_usage("/dev/shm").free)
    with connected(cluster.address):
        nodes = gpu_nodes()
    if not nodes:
        return None
    kinds = [name.removeprefix(ACCELERATOR) for name in nodes[0] if name.startswith(ACCELERATOR)]
    return Machine(
        _card_called(plan.gpu or "".join(kinds) or "unnamed"),
        gpus=int(sum(node["GPU"] for node in nodes)),
        gpus_a_node=int(min(node["GPU"] for node in nodes)),
        store_bytes=min(node.get("object_store_memory", 0) for node in nodes) or None,
    )


def _card_called(name: str) -> Card:
    for card in CARDS.values():
        if card.name in name.lower().replace(" ", ""):
            return card
    raise UserError(f"No figures are known for these GPUs ({name}). Set plan.gpu to the nearest of {', '.join(CARDS)}.")


@cache
def _processor() -> Machine:
    """Time one core for a moment: on a product of many rows, and on reading the weights for one."""
    weights = torch.ones(12, 1536, 1024)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = {}
    for rows in (1, 128):
        x = torch.ones(rows, weights.shape[-1])
        frozen_linear(x, weights[0])
        start = time.thread_time()
        for weight in weights:
            frozen_linear(x, weight)
        seconds[rows] = time.thread_time() - start
    torch.set_num_threads(threads)
    core = Card(
        "cpu", psutil.virtual_memory().total, 2 * 128 * weights.numel() / seconds[128], weights.nbytes / seconds[1]
    )
    return Machine(core, gpus=0, cores=len(os.sched_getaffinity(0)))
