"""The training loop, and its recovery from faults."""

import time
from dataclasses import asdict
from functools import partial

import numpy as np

from actors.runtime.draining import NodeDrained
from actors.runtime.faults import Attempts, Fault
from actors.runtime.group import just_wait
from actors.stream import Stream
from actors.trainer_group import TrainerGroup
from jobs.config.schema import Settings
from jobs.reporting.console import Bar, warn
from jobs.reporting.metrics import StepMetrics, loss_metrics
from jobs.reporting.tracking import RunLog
from jobs.training.ahead import Dealt, StepsAhead
from jobs.training.checkpointer import Checkpointer
from jobs.training.stopping import StopRequested
from jobs.training.workers import Workers
from pipeline.data.sampling.sampler import Sampler
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoint, RunState
from pipeline.training.frequent_head import needs_whole_head
from pipeline.training.schedule import learning_rate

PROGRESS = "{stage}  loss {loss:.3f}  expected length {expected_accept_length:.2f}  {tokens_per_second:,.0f} tokens/s"
NOT_FINITE = (
    "{} steps in a row had hidden states or gradients that were not finite. The last good weights are in {}. "
    "Check that the target gives finite states on this data, or start warm with a lower train.learning_rate."
)


class Loop:
    def __init__(
        self,
        settings: Settings,
        sampler: Sampler,
        steps: int,
        workers: Workers,
        checkpointer: Checkpointer,
        log: RunLog,
    ) -> None:
        self.schedule = settings.schedule
        self.train = settings.train
        self.caches_states = settings.cache.budget_gb > 0
        self.sampler = sampler
        self.steps = steps
        self.workers = workers
        self.checkpointer = checkpointer
        self.log = log
        self._attempts = Attempts(settings.cluster.max_restarts)
        self._furthest = 0  # the last step that any group of trainers has finished

    def run(self, beginning: RunState) -> Checkpoint:
        """Train to the last step. When a trainer is lost, a new group starts from the last checkpoint."""
        while (saved := self.checkpointer.saved) is None or saved.state.step < self.steps:
            furthest = self._furthest
            try:
                with self.workers.start_trainers() as trainers, self.workers.stopper.using(trainers.placements):
                    self._train_from(beginning.with_progress_of(saved.state) if saved else beginning, trainers)
            except Fault as fault:
                if self._furthest > furthest:
                    self._attempts.succeeded()
                self._attempts.failed(fault)
                saved = self.checkpointer.fall_back()
                warn(f"Restarting the trainers from step {saved.state.step if saved else 0}: {fault}.")
        return Checkpoint(saved.folder, beginning.with_progress_of(saved.state))

    def _train_from(self, state: RunState, trainers: TrainerGroup) -> None:
        self.log.metrics.rewind(state.step)
        with (
            StepsAhead(self.sampler, range(state.step, self.steps), len(trainers)) as ahead,
            Stream(ahead.feeds(), self.workers.capturers, trainers, self.workers.window) as stream,
            Bar(self.steps, state.step) as bar,
        ):
            trainers.join(self.workers.folder, self.checkpointer.saved)
            stream.take_waits()  # starting up is no part of the first step
            self.checkpointer.start_clock()
            try:
                while state.step < self.steps:
                    self.workers.check()
                    metrics, is_cause_known = self._step(state.step, ahead.next_step(), trainers, stream)
                    state = state.after_step(metrics.skipped, is_cause_known)
                    self._record(metrics, bar)

                    if state.skipped_in_a_row >= self.train.max_skipped_in_a_row:
                        self.checkpointer.save_now(state, trainers)
                        folder = self.checkpointer.checkpoints.folder(state.step)
                        raise UserError(NOT_FINITE.format(state.skipped_in_a_row, folder))
                    if self.checkpointer.save_if_due(state, trainers):
                        stream.take_waits()
                    self.checkpointer.collect(trainers, wait=state.step == self.steps)
            except (StopRequested, NodeDrained):
                # An unfinished step has changed gradients only, so the last whole step can still be saved.
                trainers.while_waiting = just_wait  # for the capturers may be gone
                try:
                    self.checkpointer.save_now(state, trainers)
                except Fault as fault:
                    warn(f"Step {state.step} could not be saved before stopping: {fault}.")
                raise

    def _step(self, step: int, dealt: Dealt, trainers: TrainerGroup, stream: Stream) -> tuple[StepMetrics, bool]:
        """Train the 0-based `step`. Say too whether it has bad states, and only such as earlier steps had."""
        started = time.monotonic()
        span = self.schedule.span_at(step, self.steps)
        objective = span.stage
        whole_head = needs_whole_head(step, self.steps, objective)
        valid_counts = np.concatenate([feed.batch.valid_counts for feed, _ in dealt])
        totals = objective.denominators(valid_counts, self.sampler.options.proposals)
        by_stage = self.schedule if self.train.rate_schedule == "stages" else None
        rate = learning_rate(step, self.steps, self.train.learning_rate, self.train.warmup, by_stage)

        deliveries = [
            stream.hand_over(partial(trainers.accumulate, rank, feed, objective, totals, whole_head))
            for feed, rank in dealt
        ]
        with self.workers.stopper.held():
            results = trainers.apply(rate)

        seconds = time.monotonic() - started
        tokens = sum(feed.tokens for feed, _ in dealt)
        rows = sum(len(feed.batch.input_ids) for feed, _ in dealt)
        metrics = StepMetrics(
            step=step + 1,
            stage=span.name,
            **loss_metrics(results),
            learning_rate=rate,
            tokens=tokens,
            target_tokens=sum(one.target_tokens for one in deliveries),
            shipped_tokens=rows,
            blocks=len(valid_counts),
            tokens_per_second=tokens / seconds,
            seconds=seconds,
            **asdict(stream.take_waits()),
            cached_share=sum(one.cached_samples for one in deliveries) / self.train.batch_size,
            nodes=len(set(trainers.nodes)),
            local_share=sum(one.local_rows for one in deliveries) / rows,
        )
        return metrics, not (all(one.is_finite for one in deliveries) or any(one.has_new_fault for one in deliveries))

    def _record(self, metrics: StepMetrics, bar: Bar) -> None:
        self.log.metrics.add(metrics.as_line())
        self.log.tracker.step(metrics)
        self._furthest = max(self._furthest, metrics.step)
        if metrics.skipped:
            warn(f"Step {metrics.step} was skipped: its hidden states or its gradient were not finite.")
        else:
            may_quicken = self.caches_states and metrics.cached_share < 1  # as later epochs need not run the target
            bar.update(metrics.step, PROGRESS.format(**vars(metrics)), may_quicken)
