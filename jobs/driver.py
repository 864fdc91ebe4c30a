"""The training loop, and its recovery from faults."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from actors.faults import Attempts, Fault
from actors.group import TrainerGroup
from actors.placement import Seat, check_store
from actors.pool import Pool
from actors.stream import Stream
from actors.trainer import Trainer, TrainerSetup
from jobs.console import Bar, warn
from jobs.held_out import HeldOutScores
from jobs.metrics import step_figures
from jobs.planning import Run
from jobs.stopping import Stopper, StopRequested
from jobs.tracking import Tracker
from pipeline.blocks import Row
from pipeline.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.data.plan import deal
from pipeline.errors import UserError
from pipeline.losses.schedule import learning_rate
from pipeline.losses.terms import Denominators, Objective

PROGRESS = "{stage}  loss {loss:.3f}  expected length {expected_accept_length:.2f}  {tokens_per_second:,.0f} tokens/s"
NOT_FINITE = (
    "{} steps in a row had hidden states or gradients that were not finite. The last good weights are in {}. "
    "Check that the target gives finite states on this data, or start warm with a lower train.learning_rate."
)


def stream_window(run: Run, dtype: str) -> int:
    """Rows in flight. By default each actor has one in hand and one waiting."""
    cluster, train, config = run.settings.cluster, run.settings.train, run.start.config
    window = cluster.window or 2 * (cluster.trainers + cluster.capturers)
    tokens = min(max(train.row_tokens, run.longest_sample), train.batch_size * run.longest_sample)
    check_store(tokens * (len(config.taps) + 1) * config.hidden_size * getattr(torch, dtype).itemsize, window)
    return window


@dataclass
class Driver:
    run: Run
    beginning: RunState  # at step 0
    seats: list[Seat]
    window: int
    capturers: Pool
    checkpoints: Checkpoints
    tracker: Tracker
    scores: HeldOutScores
    stopper: Stopper
    _furthest: int = 0  # the last step that any group has finished

    def train(self, checkpoint: Checkpoint | None) -> Checkpoint:
        """To the last step. When a trainer is lost, a new group starts from the last checkpoint."""
        settings, train = self.run.settings, self.run.settings.train
        setup = TrainerSetup(
            self.run.start, train.betas, train.weight_decay, train.clip, train.activation_checkpointing, train.compile
        )
        attempts = Attempts(settings.cluster.max_restarts)
        while checkpoint is None or checkpoint.state.step < self.run.steps:
            furthest = self._furthest
            try:
                with TrainerGroup(self.seats, settings.cluster.timeout, Trainer, setup) as trainers:
                    checkpoint = self._train_from(checkpoint, trainers)
            except Fault as fault:
                if self._furthest > furthest:
                    attempts.succeeded()
                attempts.failed(fault)
                checkpoint = self.checkpoints.latest(warn)
                warn(f"Restarting the trainers from step {checkpoint.state.step if checkpoint else 0}: {fault}.")
        return checkpoint

    def _train_from(self, checkpoint: Checkpoint | None, trainers: TrainerGroup) -> Checkpoint | None:
        run, train = self.run, self.run.settings.train
        state = self.beginning.with_progress_of(checkpoint.state) if checkpoint else self.beginning
        self.tracker.metrics.rewind(state.step)
        rows = (row for step in range(state.step, run.steps) for row in run.plan.rows(step))
        with Stream(rows, self.capturers, trainers, self.window) as stream, Bar(run.steps, state.step) as bar:
            trainers.join(run.folder, checkpoint, stream.wait)
            stream.take_waits()
            try:
                while state.step < run.steps:
                    self.stopper.check()
                    figures = self._step(state.step, trainers, stream)
                    state = state.after_step(figures["skipped"])
                    self._record(figures, bar)
                    stuck = state.skipped_in_a_row >= train.max_skipped_in_a_row
                    due = state.step % train.checkpoint_every == 0 or state.step == run.steps
                    if due or stuck or self._scored(state):
                        checkpoint = self._save(state, trainers, stream)
                    if stuck:
                        raise UserError(NOT_FINITE.format(state.skipped_in_a_row, self.checkpoints.folder(state.step)))
                    self.scores.collect()
            except StopRequested:
                # Rows of the unfinished step have changed gradients only, so the last whole step can still be saved.
                if state.step > (checkpoint.state.step if checkpoint else 0):
                    self._save(state, trainers, stream)
                raise
        return checkpoint

    def _step(self, step: int, trainers: TrainerGroup, stream: Stream) -> dict[str, Any]:
        """Train the 0-based `step`, and return its row of metrics.jsonl."""
        run, train, started = self.run, self.run.settings.train, time.monotonic()
        rows = run.plan.rows(step)
        ranks = deal(rows, len(trainers))
        stage, objective = run.settings.schedule.stage_at(step, run.steps)
        totals = objective.denominators(np.concatenate([row.valid_counts for row in rows]), run.start.config.proposals)
        rate = learning_rate(step, run.steps, train.learning_rate, train.warmup)

        cached = 0
        for row, rank in zip(rows, ranks, strict=True):
            cached += self._hand_over(stream, trainers, rank, row, objective, totals)
        with self.stopper.held():
            results = trainers.on_each("apply", stream.wait, lambda rank: (ranks.count(rank), rate))

        seconds, tokens = time.monotonic() - started, sum(len(row.input_ids) for row in rows)
        return {
            "step": step + 1,
            "stage": stage,
            **step_figures(results),
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
            "seconds": seconds,
            **asdict(stream.take_waits()),
            "cached_share": cached / train.batch_size,
        }

    def _record(self, figures: dict[str, Any], bar: Bar) -> None:
        self.tracker.step(figures)
        self._furthest = max(self._furthest, figures["step"])
        if figures["skipped"]:
            warn(f"Step {figures['step']} was skipped: its hidden states or its gradient were not finite.")
        else:
            bar.update(figures["step"], PROGRESS.format(**figures))

    @staticmethod
    def _hand_over(
        stream: Stream, trainers: TrainerGroup, rank: int, row: Row, objective: Objective, totals: Denominators
    ) -> int:
        """A function of its own, so that the driver's reference ends with it and the store can free the row."""
        capture, receipt = stream.next()
        trainers.accumulate(rank, row, capture, receipt.finite, objective, totals)
        return receipt.cached_samples

    def _scored(self, state: RunState) -> bool:
        return bool(self.scores) and (state.step % self.run.settings.eval.every == 0 or state.step == self.run.steps)

    def _save(self, state: RunState, trainers: TrainerGroup, stream: Stream) -> Checkpoint:
        checkpoint = Checkpoint(self.checkpoints.folder(state.step), state)
        with self.stopper.held():
            self.tracker.metrics.sync()
            trainers.on_each("save", stream.wait, lambda _: (self.checkpoints, state))
        if self._scored(state):
            self.scores.submit(checkpoint)
        self.checkpoints.prune(state.step, self.run.settings.train.keep_checkpoints, self.scores.in_use)
        return checkpoint
