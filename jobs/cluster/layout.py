"""From settings to a connected cluster with a place for every actor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from actors.engines.protocol import EngineSetup
from actors.engines.registry import ENGINES
from actors.runtime.actor import Actor
from actors.runtime.cluster import cluster_address, connected
from actors.runtime.gpus import NodeCheck, check_driver
from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from actors.runtime.placement import Placement, ResourceRequest, cluster_gpus, free_places, reserve
from actors.runtime.pool import Pool, Supervision
from actors.target_worker import CacheSetup, TargetWorker
from jobs.config.schema import ClusterSettings, TargetSettings
from jobs.config.secrets import known_secrets
from jobs.reporting.console import say, warn
from jobs.reporting.outcome import report_failure
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.target.spec import TargetSpec

HALF_A_GPU = 0.5
SMALLEST_FLEX_HEAD = 16


@dataclass(frozen=True)
class Layout:
    engine: TargetSettings
    hardware: Hardware
    supervision: Supervision
    capturers: list[Placement]
    trainers: list[Placement]
    evaluators: list[Placement]

    def target_pool(
        self,
        target: TargetSpec,
        decode_requests: int,
        *,
        template_options: dict[str, Any] | None = None,
        date: str | None = None,
        drafter: DrafterConfig | None = None,
        capture_requests: int = 1,
        cache: CacheSetup | None = None,
    ) -> Pool[TargetWorker]:
        setup = EngineSetup(
            target=target,
            name=self.engine.engine,
            taps=drafter.taps if drafter else (),
            worker=drafter.worker if drafter else None,
            tensor_parallel=self.engine.tensor_parallel,
            options=self.engine.options,
            shares_gpu=self.capturers[0].gpus == HALF_A_GPU,
            capture_requests=capture_requests,
            decode_requests=decode_requests,
        )
        pool = Pool(
            self.capturers,
            self.supervision,
            lambda place: Actor(place, TargetWorker, setup, cache, template_options, date),
        )
        pool.on_every_start(TargetWorker.check_installation)
        return pool


def check_layout(cluster: ClusterSettings, engine: TargetSettings, training: bool = False) -> None:
    """Refuse what can be known without a cluster."""
    require(
        _is_one_of_each(cluster, engine) or not cluster.share_gpu,
        "cluster.share_gpu puts one trainer and one engine on one GPU. Set it to false for more of either.",
    )
    if cluster_address(cluster.address) is None:  # on a cluster, only the actors' nodes need the engine
        ENGINES[engine.engine].check_installation(for_capture=training)
        if cluster.device != "cpu":
            check_driver()


def check_drafter(cluster: ClusterSettings, drafter: DrafterConfig) -> None:
    """Refuse a drafter that cannot train on GPUs, where it is known without a cluster that it would have to."""
    has_own_gpus = cluster_address(cluster.address) is None and torch.cuda.device_count() > 0
    if cluster.device == "cuda" or (cluster.device == "auto" and has_own_gpus):
        _check_head_size(drafter)


def _check_head_size(drafter: DrafterConfig) -> None:
    require(
        drafter.head_dim >= SMALLEST_FLEX_HEAD,
        f"The drafter has heads of {drafter.head_dim}, and flex attention on a GPU needs {SMALLEST_FLEX_HEAD} or more. "
        f"Set drafter.head_dim={SMALLEST_FLEX_HEAD}, or cluster.device=cpu.",
    )


def check_target(engine: TargetSettings, target: TargetSpec, drafter: DrafterConfig | None = None) -> None:
    ENGINES[engine.engine].check_target(target, drafter)


def report_loss(loss: str) -> None:
    report_failure(
        f"The Ray cluster is lost: {loss}, as happens when a machine runs out of memory. "
        "Run the same command again, and it goes on from what it has saved."
    )


@contextmanager
def open_layout(
    cluster: ClusterSettings,
    engine: TargetSettings,
    folder: Path,
    *,
    training: bool = False,
    scoring: bool = False,
    every_gpu: bool = False,
    drafter: DrafterConfig | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[Layout]:
    """Reserve the places. `scoring` asks for the evaluator, if there is to be one.

    GPUs are checked to be fit to train `drafter`, whether this layout does that or a later one.
    """
    with connected(cluster.address, cluster.store_gb, report_loss):
        on_gpus = cluster.device == "cuda" or (cluster.device == "auto" and cluster_gpus() > 0)
        if on_gpus and drafter is not None:
            _check_head_size(drafter)
        if on_gpus and every_gpu:
            free = free_places(engine.tensor_parallel, cluster.capturer_resource)
            cluster = replace(cluster, capturers=max(cluster.capturers, free))
        requests = _requests(cluster, engine, on_gpus, training, scoring)
        hardware = Hardware(
            device="cuda" if on_gpus else "cpu",
            dtype=cluster.dtype or ("bfloat16" if on_gpus else "float32"),
            threads=cluster.threads or 0,
        )
        supervision = Supervision(cluster.timeout, cluster.max_restarts, warn, while_waiting)

        def new_log(name: str) -> Log:
            return Log.new(folder / "logs", name, known_secrets())

        most_busy = cluster.window if training else None
        with reserve(requests, hardware, cluster.wait_seconds, new_log, most_busy, on_scaling=say) as placements:
            if on_gpus:
                _check_nodes(placements, supervision, drafter is not None or ENGINES[engine.engine].is_server)
            yield Layout(engine, hardware, supervision, **placements)


def _check_nodes(placements: dict[str, list[Placement]], supervision: Supervision, uses_triton: bool) -> None:
    one_each = {place.node: place for role in placements.values() for place in role}
    with Pool(list(one_each.values()), supervision, lambda place: Actor(place, NodeCheck)) as pool:
        for call in pool.on_each(NodeCheck.run, uses_triton):
            pool.result(call)


def _is_one_of_each(cluster: ClusterSettings, engine: TargetSettings) -> bool:
    return cluster.trainers == cluster.capturers == engine.tensor_parallel == 1


def _requests(
    cluster: ClusterSettings, engine: TargetSettings, on_gpus: bool, training: bool, scoring: bool
) -> list[ResourceRequest]:
    shares_gpu = cluster.share_gpu
    if shares_gpu is None:
        shares_gpu = _is_one_of_each(cluster, engine) and cluster_gpus() == 1
    capturer_gpus: float = engine.tensor_parallel
    trainer_gpus: float = 1
    if not on_gpus:
        capturer_gpus = trainer_gpus = 0
    elif training and shares_gpu:
        capturer_gpus = trainer_gpus = HALF_A_GPU
    has_evaluator = scoring and cluster.evaluator_gpus > 0
    return [
        ResourceRequest("capturers", cluster.capturers, capturer_gpus, cluster.capturer_resource),
        ResourceRequest("trainers", cluster.trainers if training else 0, trainer_gpus, cluster.trainer_resource),
        ResourceRequest("evaluators", 1 if has_evaluator else 0, 1 if on_gpus else 0, cluster.trainer_resource),
    ]
