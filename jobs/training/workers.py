"""Start the actors of a training run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from actors.evaluator import Evaluator
from actors.runtime.actor import Actor
from actors.runtime.hardware import Hardware
from actors.runtime.placement import check_store
from actors.runtime.pool import Pool
from actors.target_worker import CacheSetup, TargetWorker
from actors.trainer import TrainerSetup
from actors.trainer_group import TrainerGroup
from jobs.cluster.layout import Layout, open_layout
from jobs.config.schema import Settings
from jobs.folders.paths import lasting_path
from jobs.inputs.prompts import decode_options
from jobs.training.run import Run
from jobs.training.sizing import warn_of_idle_gpus
from jobs.training.stopping import Stopper
from pipeline.files import cache_home


@dataclass(frozen=True)
class Workers:
    hardware: Hardware
    folder: Path  # where the trainers meet
    capturers: Pool[TargetWorker]
    evaluators: Pool[Evaluator] | None
    start_trainers: Callable[[], TrainerGroup]  # called again whenever a trainer is lost
    window: int  # the micro-batches in flight
    stopper: Stopper


@contextmanager
def open_workers(settings: Settings, run: Run, folder: Path, dtype: str | None, scoring: bool) -> Iterator[Workers]:
    """`dtype` is that of the checkpoint, if the run resumes from one."""
    stopper = Stopper()
    cluster = replace(settings.cluster, dtype=cast(Any, dtype or settings.cluster.dtype))
    config = run.initialisation.config
    reserving = open_layout(
        cluster, settings.target, folder, training=True, scoring=scoring, drafter=config, while_waiting=stopper.check
    )
    with reserving as layout, stopper.listening(), ExitStack() as pools:
        warn_of_idle_gpus(layout)
        window = _stream_window(settings, run, layout)
        capturers = pools.enter_context(_start_capturers(settings, run, layout))
        evaluators = pools.enter_context(_start_evaluators(settings, run, layout)) if layout.evaluators else None
        start_trainers = partial(_start_trainers, settings, run, layout)
        yield Workers(layout.hardware, folder, capturers, evaluators, start_trainers, window, stopper)


def _stream_window(settings: Settings, run: Run, layout: Layout) -> int:
    """By default each actor has one micro-batch in hand and one waiting."""
    cluster = settings.cluster
    config = run.initialisation.config
    window = cluster.window or 2 * (cluster.trainers + cluster.capturers)
    tokens = min(max(settings.train.row_tokens, run.longest_sample), settings.train.batch_size * run.longest_sample)
    token_bytes = (len(config.taps) + 1) * config.hidden_size * getattr(torch, layout.hardware.dtype).itemsize
    check_store(tokens * token_bytes, window, layout.capturers, layout.trainers)
    return window


def _start_capturers(settings: Settings, run: Run, layout: Layout) -> Pool[TargetWorker]:
    cache = None
    if settings.cache.budget_gb:
        folder = lasting_path(settings.cache.dir) if settings.cache.dir else cache_home() / "features"
        cache = CacheSetup(folder, int(settings.cache.budget_gb * 1e9))
    return layout.target_pool(
        run.initialisation.target,
        settings.decode.most_requests,
        drafter=run.initialisation.config,
        capture_requests=run.plan.most_samples(),
        cache=cache,
    )


def _start_evaluators(settings: Settings, run: Run, layout: Layout) -> Pool[Evaluator]:
    target = run.initialisation.target
    arguments = (target, run.initialisation.config.taps, run.prompts.requests, decode_options(settings.decode))
    return Pool(layout.evaluators, layout.supervision, lambda place: Actor(place, Evaluator, *arguments))


def _start_trainers(settings: Settings, run: Run, layout: Layout) -> TrainerGroup:
    train = settings.train
    setup = TrainerSetup(
        initialisation=run.initialisation,
        betas=train.betas,
        weight_decay=train.weight_decay,
        clip=train.clip,
        activation_checkpointing=train.activation_checkpointing,
        compile=train.compile,
        frequent_tokens=run.frequent_tokens,
    )
    return TrainerGroup(layout.trainers, layout.supervision.timeout, setup)
