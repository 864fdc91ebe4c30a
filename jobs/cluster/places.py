"""From a layout to a connected cluster with a place for every actor."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from actors.engines.protocol import EngineSetup
from actors.engines.registry import ENGINES
from actors.runtime.actor import Actor
from actors.runtime.capacity import cluster_gpus
from actors.runtime.cluster import cluster_address, connected
from actors.runtime.gpus import NodeCheck, check_driver
from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from actors.runtime.placement import Placement, gpus_by_host, reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import described
from actors.server_worker import ServerWorker
from actors.target_worker import CacheSetup, TargetWorker
from jobs.cluster.fitness import check_allowed, warn_of_emulated_bf16
from jobs.cluster.moving import room_after_a_drain
from jobs.config.schema import Settings, TargetSettings
from jobs.config.secrets import known_secrets
from jobs.reporting.console import say, warn
from jobs.reporting.outcome import report_loss
from jobs.resolving.layout import Layout, uses_gpus
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError
from pipeline.target.config import read_config
from pipeline.target.size import TargetSize, target_size
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class Places:
    engine: TargetSettings
    layout: Layout
    supervision: Supervision
    capturers: list[Placement]
    trainers: list[Placement]
    evaluators: list[Placement]

    def target_pool(
        self,
        target: TargetSpec,
        decode_requests: int,
        *,
        longest: int = 1,
        measures: bool = False,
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
            drafter=drafter,
            tensor_parallel=self.engine.tensor_parallel,
            options=self.engine.options,
            shares_gpu=self.layout.shares_gpu,
            capture_requests=capture_requests,
            decode_requests=decode_requests,
            longest=longest,
            measures=measures,
            size=_size_of(target) if self.layout.device == "cuda" else None,
        )
        pool = Pool(
            self.capturers,
            self.supervision,
            lambda place: Actor(place, TargetWorker, setup, cache, template_options, date),
        )
        pool.on_every_start(TargetWorker.check_installation)
        return pool

    def server_pool(
        self, engine: str, target: TargetSpec, longest: int, template_options: dict[str, Any] | None
    ) -> Pool[ServerWorker]:
        """Start one actor in the first capturer's place. That capturer must have ended."""
        options = self.engine.options if engine == self.engine.engine else {}
        setup = EngineSetup(
            target, engine, tensor_parallel=self.engine.tensor_parallel, options=options, longest=longest
        )
        return Pool(self.capturers[:1], self.supervision, lambda at: Actor(at, ServerWorker, setup, template_options))


def _size_of(target: TargetSpec) -> TargetSize:
    folder = target.folder()
    return target_size(target, read_config(folder, target.trust_remote_code), folder)


def check_split(chosen: TargetSettings, target: TargetSpec, served: DrafterConfig | None) -> None:
    if reason := ENGINES[chosen.engine].uneven_split(target, served, chosen.tensor_parallel, chosen.options):
        raise UserError(reason)


@contextmanager
def gpus_at_hand(settings: Settings, trains: bool = False) -> Iterator[int]:
    """Join the user's cluster, and count the GPUs that the job may take. A private one is not started yet."""
    cluster = settings.cluster
    if cluster_address(cluster.address) is not None:  # where only the actors' nodes need the engine
        with connected(cluster.address, on_loss=report_loss):
            yield _allowed(settings, cluster_gpus())
        return
    ENGINES[settings.target.engine].check_installation(for_capture=trains)
    if cluster.device != "cpu" and settings.plan.gpus != 0:
        check_driver()
    yield _allowed(settings, torch.cuda.device_count())


def _allowed(settings: Settings, present: int) -> int:
    cluster = settings.cluster
    gpus = present if settings.plan.gpus is None else min(present, settings.plan.gpus)
    if cluster.dtype == "bfloat16" and not uses_gpus(cluster, gpus):
        warn_of_emulated_bf16(cluster, "For a new run, set cluster.dtype=auto.")
    return gpus


@contextmanager
def reserve_places(
    layout: Layout,
    settings: Settings,
    folder: Path,
    *,
    every_gpu: bool = False,
    will_train: bool = False,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[Places]:
    """`every_gpu` adds capturers on free GPUs, up to plan.gpus. `will_train` checks the nodes for a later layout."""
    cluster = settings.cluster
    trains = layout.trainers.count > 0
    check_allowed(layout)
    spare: float = 0
    if every_gpu and layout.device == "cuda":
        spare = math.inf if layout.most_gpus is None else (layout.most_gpus - layout.gpus) // layout.capturers.gpus
    with (
        connected(cluster.address, cluster.store_gb, report_loss),
        room_after_a_drain(layout.requests, cluster.timeout),
    ):
        hardware = Hardware(layout.device, layout.dtype, threads=cluster.threads or 0)
        supervision = Supervision(cluster.timeout, cluster.max_restarts, warn, while_waiting)

        def new_log(name: str) -> Log:
            return Log.new(folder / "logs", name, known_secrets())

        most_busy = cluster.window if trains else None
        with reserve(layout.requests, hardware, cluster.wait_seconds, new_log, most_busy, say, spare) as placements:
            layout = replace(layout, capturers=replace(layout.capturers, count=len(placements["capturers"])))
            if layout.device == "cuda":
                hosts = gpus_by_host([place for role in placements.values() for place in role])
                where = ", ".join(f"{gpus:g} on {host}" for host, gpus in hosts.items())
                say(f"The job takes {described(layout.requests)}: {where}.")
                _check_nodes(placements, supervision, trains or will_train or ENGINES[settings.target.engine].is_server)
            yield Places(settings.target, layout, supervision, **placements)


def _check_nodes(placements: dict[str, list[Placement]], supervision: Supervision, uses_triton: bool) -> None:
    one_each = {place.node: place for role in placements.values() for place in role}
    with Pool(list(one_each.values()), supervision, lambda place: Actor(place, NodeCheck)) as pool:
        for call in pool.on_each(NodeCheck.run, uses_triton):
            pool.result(call)
