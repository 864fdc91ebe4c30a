"""The real loop and stream, with actors that sleep in place of GPUs: `python -m benchmarks.driver_scaling [N]`.

Most of the driver's time goes into Ray's three calls for each micro-batch. With 16 actors a side, on the driver's own
two cores, it kept the capturers 93% busy on samples of 3,000 to 4,096 tokens, and the trainers 78% on 600 to 2,000.
"""

import json
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import numpy as np

from actors.capture import Capture, Receipt
from actors.runtime.actor import Actor
from actors.runtime.cluster import connected
from actors.runtime.hardware import Hardware
from actors.runtime.placement import Placement, reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import ResourceRequest
from actors.stream import Window
from actors.trainer import StepResult, Trainer
from actors.trainer_group import TrainerGroup
from jobs.launch.running import read_invocation
from jobs.reporting.metrics import StepLog, StepMetrics
from jobs.reporting.tracking import RunLog, Tracker
from jobs.training.checkpointer import Checkpointer
from jobs.training.held_out import Scores
from jobs.training.loop import Loop
from jobs.training.prompts import Prompts
from jobs.training.stopping import Stopper
from jobs.training.workers import Workers
from pipeline.blocks import Bools, Ints, MicroBatch
from pipeline.data.sampling.feeds import Bundle
from pipeline.data.sampling.replies import Replies
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions
from pipeline.decoding.statistics import Score
from pipeline.training.checkpoint import Checkpoints, RunState

# Estimates for the Qwen3-8B recipe on H100s.
SECONDS_A_TOKEN = 1 / 35_000
SECONDS_A_BLOCK = 0.152 / 1024
UPDATE_SECONDS = 0.05
STEPS = 6
TIMEOUT = 900
STATES = np.zeros((64, 1024), np.int16)  # large enough to go through the store


class SleepingCapturer:
    def __init__(self, hardware: Hardware) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._begun: deque[Future[None]] = deque()

    def begin_capture(self, bundle: Bundle) -> None:
        self._begun.append(self._thread.submit(time.sleep, sum(crop.rows for crop in bundle) * SECONDS_A_TOKEN))

    def finish_capture(self) -> tuple[Receipt, Capture]:
        self._begun.popleft().result()
        return Receipt(), Capture(STATES, STATES)

    def close(self) -> None:
        """Do nothing: it holds no engine."""


class SleepingTrainer(Trainer):
    def join(self, *arguments: Any) -> None:  # type: ignore[override]
        """Do nothing: there is no model."""

    def accumulate(self, batch: MicroBatch, *arguments: Any) -> None:  # type: ignore[override]
        time.sleep(len(batch.anchors) * SECONDS_A_BLOCK)

    def apply(self, batches: int, learning_rate: float) -> StepResult:
        time.sleep(UPDATE_SECONDS)
        return StepResult(True, 1.0, {"loss": 1.0, **dict.fromkeys(("overlap", "survival", "valid"), np.ones(7))})

    def begin_save(self, *arguments: Any) -> None:  # type: ignore[override]
        """Do nothing: there are no weights."""

    def is_saved(self, wait: bool) -> bool:
        return True


class Samples:
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = np.random.default_rng(0).integers(shortest, longest, 10_000)

    def __getitem__(self, number: int) -> tuple[Ints, Bools]:
        length = self._lengths[number]
        return np.zeros(length, np.int64), np.arange(length) > 100


class TimedLog(StepLog[StepMetrics]):
    """Notes the time, and the CPU time of all of the driver's threads, at the end of each step."""

    def add(self, line: dict[str, Any]) -> None:
        super().add({**line, "wall_seconds": time.perf_counter(), "driver_seconds": time.process_time()})


def measure(samples: Samples, capturers: Pool[Any], places: list[Placement], folder: Path) -> str:
    overrides = ["experiment=qwen3_8b_dfly", "wandb.mode=disabled", "cluster.max_restarts=0", f"output_dir={folder}"]
    invocation = read_invocation("train", overrides)
    settings = invocation.settings
    train = settings.train
    options = SamplerOptions(0, train.batch_size, train.anchors, 7, train.row_tokens, train.row_blocks)
    lengths = np.array([len(samples[number][0]) for number in range(10_000)])
    plan = Sampler([Part(samples, Replies.whole(np.arange(10_000), lengths), 1)], options)
    metrics = TimedLog(folder / "metrics.jsonl", StepMetrics)
    checkpoints = Checkpoints(folder / "checkpoints")
    blank: dict[str, Any] = dict.fromkeys((field.name for field in fields(RunState)), 0)
    workers = Workers(
        folder=folder,
        places=cast(Any, None),
        capturers=capturers,
        evaluators=None,
        start_trainers=lambda: TrainerGroup(places, TIMEOUT, cast(Any, None), SleepingTrainer),
        window=Window(2 * (len(places) + len(capturers))),
        stopper=Stopper(),
    )
    with Tracker(invocation) as tracker:
        log = RunLog(metrics, StepLog(folder / "history.jsonl", Score), tracker)
        scores = Scores(None, 0, Prompts({}, []), checkpoints, log)
        checkpointer = Checkpointer(checkpoints, train, STEPS, scores, log, workers.stopper)
        Loop(settings, plan, STEPS, workers, checkpointer, log).run(RunState(**blank))

    # The first step starts with a full window, and the last ends with an empty one.
    steady = range(1, STEPS - 1)
    before, *_, last, _ = map(json.loads, metrics.path.read_text().splitlines())
    seconds = last["wall_seconds"] - before["wall_seconds"]
    batches = [feed.batch for step in steady for feed in plan.feeds(step)]
    capturing = sum(len(batch.input_ids) for batch in batches) * SECONDS_A_TOKEN / len(capturers)
    training = sum(len(batch.anchors) for batch in batches) * SECONDS_A_BLOCK / len(places)
    training += len(steady) * UPDATE_SECONDS
    milliseconds = 1e3 * (last["driver_seconds"] - before["driver_seconds"]) / len(batches)
    busy = f"| {capturing / seconds:.0%} | {training / seconds:.0%}"
    return f"{busy} | {len(batches) / seconds:.0f} | {milliseconds:.1f} ms |"


def main(actors: int) -> None:
    requests = [ResourceRequest("capturers", actors, 0), ResourceRequest("trainers", actors, 0)]
    supervision = Supervision(TIMEOUT, 0, print)
    with (
        connected("local", store_gb=1),
        reserve(requests, Hardware("cpu", "float32", 1), TIMEOUT) as places,
        Pool(places["capturers"], supervision, lambda place: Actor(place, SleepingCapturer)) as capturers,
    ):
        for call in capturers.on_each(SleepingCapturer.close):
            capturers.result(call)
        print("| Tokens a sample | Capturers busy | Trainers busy | Micro-batches a second | Driver's time for each |")
        for lengths in ((3000, 4096), (600, 2000)):
            with tempfile.TemporaryDirectory() as scratch:
                figures = measure(Samples(*lengths), capturers, places["trainers"], Path(scratch))
            print(f"| {lengths[0]:,} to {lengths[1]:,} {figures}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 16)
