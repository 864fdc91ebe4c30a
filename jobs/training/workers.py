"""Start the actors of a training run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from actors.engines.registry import ENGINES
from actors.evaluator import Evaluator
from actors.runtime.actor import Actor
from actors.runtime.object_store import check_store
from actors.runtime.pool import Pool
from actors.stream import Window
from actors.target_worker import CacheSetup, TargetWorker
from actors.trainer import TrainerSetup
from actors.trainer_group import TrainerGroup
from jobs.cluster.places import Places, reserve_places
from jobs.evaluation.setup import longest_request
from jobs.folders.paths import lasting_path
from jobs.inputs.prompts import decode_options
from jobs.training.checks import warn_of_idle_gpus
from jobs.training.run import Run
from jobs.training.stopping import Stopper
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.files import cache_home


@dataclass(frozen=True)
class Workers:
    folder: Path  # where the trainers meet
    places: Places
    capturers: Pool[TargetWorker]
    evaluators: Pool[Evaluator] | None
    start_trainers: Callable[[], TrainerGroup]  # called again whenever a trainer is lost
    window: Window
    stopper: Stopper

    def check(self) -> None:
        """Raise if the job has to stop or to move. A pool does so only while it is waited for."""
        self.stopper.check()
        self.stopper.check_places(self.capturers.placements + (self.evaluators.placements if self.evaluators else []))


@contextmanager
def open_workers(run: Run) -> Iterator[Workers]:
    job = run.job
    stopper = Stopper()
    reserving = reserve_places(job.layout, job.settings, run.folder, while_waiting=stopper.check)
    with reserving as places, stopper.listening(), ExitStack() as pools:
        places = replace(places, supervision=replace(places.supervision, check_places=stopper.check_places))
        warn_of_idle_gpus(job.layout)
        batch_bytes = job.micro_batch_tokens * job.token_bytes
        spare_rows = check_store(batch_bytes, job.layout.window, places.capturers, places.trainers) / job.token_bytes
        capturers = pools.enter_context(_start_capturers(run, places))
        if job.layout.device == "cuda" and run.prompts.sets and ENGINES[job.settings.target.engine].is_server:
            capturers.result(capturers.submit(TargetWorker.check_serving))
        evaluators = pools.enter_context(_start_evaluators(run, places)) if places.evaluators else None
        window = Window(job.layout.window, min(job.store_rows, job.least_store_rows + spare_rows))
        yield Workers(run.folder, places, capturers, evaluators, partial(_start_trainers, run, places), window, stopper)


def _start_capturers(run: Run, places: Places) -> Pool[TargetWorker]:
    settings = run.job.settings
    cache = None
    if settings.cache.budget_gb:
        folder = lasting_path(settings.cache.dir) if settings.cache.dir else cache_home() / "features"
        cache = CacheSetup(folder, int(settings.cache.budget_gb * 1e9))
    return places.target_pool(
        run.job.target,
        settings.decode.most_requests,
        longest=max(run.job.identity.data.longest, longest_request(run.prompts.sets, settings.decode)),
        measures=True,
        drafter=run.job.identity.drafter,
        capture_requests=run.sampler.most_samples(),
        cache=cache,
        template_options=settings.data.template_options,
    )


def _start_evaluators(run: Run, places: Places) -> Pool[Evaluator]:
    job = run.job
    thinking = ThinkingFinder(job.target, job.settings.data.template_options)
    requests = list(map(thinking.marked, run.prompts.requests))
    arguments = (job.target, job.identity.drafter, requests, decode_options(job.settings.decode))
    return Pool(places.evaluators, places.supervision, lambda place: Actor(place, Evaluator, *arguments))


def _start_trainers(run: Run, places: Places) -> TrainerGroup:
    train = run.job.settings.train
    frequent = run.record.frequent_tokens
    setup = TrainerSetup(
        initialisation=run.initialisation,
        betas=train.betas,
        weight_decay=train.weight_decay,
        clip=train.clip,
        activation_checkpointing=train.activation_checkpointing,
        compile=train.compile,
        frequent_tokens=None if frequent is None else np.array(frequent),
    )
    return TrainerGroup(places.trainers, places.supervision.timeout, setup)
