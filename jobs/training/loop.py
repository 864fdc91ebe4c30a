"""The training loop, and its recovery from faults."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from actors.runtime.faults import Attempts, Fault
from actors.runtime.pool import Pool
from actors.stream import Stream
from actors.target_worker import TargetWorker
from actors.trainer_group import TrainerGroup
from jobs.config.schema import TrainSettings
from jobs.reporting.console import Bar, warn
from jobs.reporting.metrics import Metrics, StepLog, loss_metrics
from jobs.reporting.tracking import Tracker
from jobs.training.ahead import Dealt, StepsAhead
from jobs.training.held_out import Scores
from jobs.training.stopping import Stopper, StopRequested
from pipeline.data.sampling.plan import Plan
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.training.frequent_head import needs_whole_head
from pipeline.training.schedule import Schedule, learning_rate

PROGRESS = "{stage}  loss {loss:.3f}  expected length {expected_accept_length:.2f}  {tokens_per_second:,.0f} tokens/s"
NOT_FINITE = (
    "{} steps in a row had hidden states or gradients that were not finite. The last good weights are in {}. "
    "Check that the target gives finite states on this data, or start warm with a lower train.learning_rate."
)


@dataclass(kw_only=True)
class Loop:
    plan: Plan
    steps: int
    schedule: Schedule
    train: TrainSettings
    beginning: RunState  # at step 0
    folder: Path
    start_trainers: Callable[[], TrainerGroup]
    max_restarts: int
    capturers: Pool[TargetWorker]
    window: int
    checkpoints: Checkpoints
    metrics: StepLog
    tracker: Tracker
    scores: Scores
    stopper: Stopper
    _furthest: int = 0  # the last step that any group of trainers has finished
    _saved: Checkpoint | None = None
    _saving: Checkpoint | None = None

    def run(self, checkpoint: Checkpoint | None) -> Checkpoint:
        """Train to the last step. When a trainer is lost, a new group starts from the last checkpoint."""
        attempts = Attempts(self.max_restarts)
        while checkpoint is None or checkpoint.state.step < self.steps:
            furthest = self._furthest
            try:
                with self.start_trainers() as trainers:
                    checkpoint = self._train_from(checkpoint, trainers)
            except Fault as fault:
                if self._furthest > furthest:
                    attempts.succeeded()
                attempts.failed(fault)
                checkpoint = self.checkpoints.latest(warn)
                warn(f"Restarting the trainers from step {checkpoint.state.step if checkpoint else 0}: {fault}.")
        return Checkpoint(checkpoint.folder, self.beginning.with_progress_of(checkpoint.state))

    def _train_from(self, checkpoint: Checkpoint | None, trainers: TrainerGroup) -> Checkpoint | None:
        state = self.beginning.with_progress_of(checkpoint.state) if checkpoint else self.beginning
        self.metrics.rewind(state.step)
        self._saved = checkpoint
        self._saving = None
        with (
            StepsAhead(self.plan, range(state.step, self.steps), len(trainers)) as ahead,
            Stream(ahead.micro_batches(), self.capturers, trainers, self.window) as stream,
            Bar(self.steps, state.step) as bar,
        ):
            trainers.join(self.folder, checkpoint)
            stream.take_waits()  # starting up is no part of the first step
            try:
                while state.step < self.steps:
                    self.stopper.check()
                    metrics = self._step(state.step, ahead.next_step(), trainers, stream)
                    state = state.after_step(metrics["skipped"])
                    self._record(metrics, bar)

                    if state.skipped_in_a_row >= self.train.max_skipped_in_a_row:
                        self._save_now(state, trainers)
                        raise UserError(NOT_FINITE.format(state.skipped_in_a_row, self.checkpoints.folder(state.step)))
                    if self._is_due(state.step):
                        self._begin_save(state, trainers)
                        stream.take_waits()
                    self._finish_save(trainers, wait=state.step == self.steps)
                    self.scores.collect()
            except StopRequested:
                # An unfinished step has changed gradients only, so the last whole step can still be saved.
                self._save_now(state, trainers)
                raise
        return self._saved

    def _step(self, step: int, dealt: Dealt, trainers: TrainerGroup, stream: Stream) -> Metrics:
        """Train the 0-based `step`."""
        started = time.monotonic()
        span = self.schedule.span_at(step, self.steps)
        objective = span.stage
        whole_head = needs_whole_head(step, self.steps, objective)
        valid_counts = np.concatenate([batch.valid_counts for batch, _ in dealt])
        totals = objective.denominators(valid_counts, self.plan.options.proposals)
        by_stage = self.schedule if self.train.rate_schedule == "stages" else None
        rate = learning_rate(step, self.steps, self.train.learning_rate, self.train.warmup, by_stage)

        cached_samples = 0
        local_tokens = 0
        trainer_nodes = trainers.nodes
        for batch, rank in dealt:
            receipt, node = stream.hand_over(partial(trainers.accumulate, rank, batch, objective, totals, whole_head))
            cached_samples += receipt.cached_samples
            if node == trainer_nodes[rank]:
                local_tokens += len(batch.input_ids)
        with self.stopper.held():
            results = trainers.apply(rate)

        seconds = time.monotonic() - started
        tokens = sum(len(batch.input_ids) for batch, _ in dealt)
        return {
            "step": step + 1,
            "stage": span.name,
            **loss_metrics(results),
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
            "seconds": seconds,
            **asdict(stream.take_waits()),
            "cached_share": cached_samples / self.train.batch_size,
            "nodes": len(set(trainer_nodes)),
            "local_share": local_tokens / tokens,
        }

    def _record(self, metrics: Metrics, bar: Bar) -> None:
        self.metrics.add(metrics)
        self.tracker.step(metrics)
        self._furthest = max(self._furthest, metrics["step"])
        if metrics["skipped"]:
            warn(f"Step {metrics['step']} was skipped: its hidden states or its gradient were not finite.")
        else:
            bar.update(metrics["step"], PROGRESS.format(**metrics))

    def _is_due(self, step: int) -> bool:
        return step == self.steps or step % self.train.checkpoint_every == 0 or self.scores.is_due(step)

    def _begin_save(self, state: RunState, trainers: TrainerGroup) -> None:
        """Stop training only for as long as it takes to copy the weights. One checkpoint is written at a time."""
        with self.stopper.held():
            self._finish_save(trainers, wait=True)
            if self.scores.is_due(state.step) or state.step == self.steps:
                self.scores.score_weights(state.step, trainers)
            self.metrics.sync()
            trainers.begin_save(self.checkpoints, state)
            self._saving = Checkpoint(self.checkpoints.folder(state.step), state)

    def _finish_save(self, trainers: TrainerGroup, wait: bool) -> None:
        with self.stopper.held():
            if self._saving is None or not trainers.is_saved(wait):
                return
            saved = self._saved = self._saving
            self._saving = None
        if self.scores.is_due(saved.state.step) or saved.state.step == self.steps:
            self.scores.submit(saved)
        self.checkpoints.prune(saved.state.step, self.train.keep_checkpoints, self.scores.in_use)

    def _save_now(self, state: RunState, trainers: TrainerGroup) -> None:
        with self.stopper.held():
            latest = self._saving or self._saved
            if state.step > (latest.state.step if latest else 0):
                self._begin_save(state, trainers)
            self._finish_save(trainers, wait=True)
