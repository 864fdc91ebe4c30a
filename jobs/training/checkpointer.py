"""Save checkpoints while training goes on, one at a time, and offer each to be scored."""

import time
from dataclasses import dataclass, field

from actors.trainer_group import TrainerGroup
from jobs.config.schema import TrainSettings
from jobs.reporting.console import warn
from jobs.reporting.tracking import RunLog
from jobs.training.held_out import Scores
from jobs.training.stopping import Stopper
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState

SHORTEST_SECONDS = 60.0  # between two checkpoints by the clock
LONGEST_SECONDS = 600.0
STALL_SHARE = 0.01  # of the time, for which they may stop training
WRITING_SHARE = 0.25  # and for which they may keep the disk busy


def interval(stall_seconds: float, writing_seconds: float) -> float:
    """Return the seconds from one checkpoint to the next, given what the last one cost."""
    affordable = max(stall_seconds / STALL_SHARE, writing_seconds / WRITING_SHARE)
    return min(max(affordable, SHORTEST_SECONDS), LONGEST_SECONDS)


@dataclass
class Checkpointer:
    """Between the checkpoints that steps call for, it saves stopgaps by the clock. Each lasts only until the next."""

    checkpoints: Checkpoints
    train: TrainSettings
    last_step: int
    scores: Scores
    log: RunLog
    stopper: Stopper
    saved: Checkpoint | None = None  # the latest that is on disk
    _saving: Checkpoint | None = None
    _stopgaps: set[int] = field(default_factory=set)
    _since: float = 0.0  # when the weights were last copied or loaded
    _stall_seconds: float = 0.0
    _writing_seconds: float = 0.0

    def start_clock(self) -> None:
        self._since = time.monotonic()

    def save_if_due(self, state: RunState, trainers: TrainerGroup) -> bool:
        is_time = time.monotonic() - self._since >= interval(self._stall_seconds, self._writing_seconds)
        if state.step % self.train.checkpoint_every and not self._is_to_be_scored(state.step):
            if self._saving is not None or not is_time:
                return False
            self._stopgaps.add(state.step)
        self._begin_save(state, trainers)
        return True

    def collect(self, trainers: TrainerGroup, wait: bool) -> None:
        """Take the checkpoint and the score that are under way, if they are ready. `wait` waits for the checkpoint."""
        self._finish_save(trainers, wait)
        self.scores.collect(wait=False)

    def save_now(self, state: RunState, trainers: TrainerGroup) -> None:
        with self.stopper.held():
            latest = self._saving or self.saved
            if state.step > (latest.state.step if latest else 0):
                self._begin_save(state, trainers)
            self._finish_save(trainers, wait=True)

    def fall_back(self) -> Checkpoint | None:
        """Forget what lost trainers were saving, and return the latest checkpoint that is whole."""
        self._saving = None
        self.saved = self.checkpoints.latest(warn)
        return self.saved

    def _is_to_be_scored(self, step: int) -> bool:
        return step == self.last_step or self.scores.is_due(step)

    def _begin_save(self, state: RunState, trainers: TrainerGroup) -> None:
        """Stop training only for as long as it takes to copy the weights."""
        with self.stopper.held():
            self._finish_save(trainers, wait=True)
            if self._is_to_be_scored(state.step):
                self.scores.before_save(state.step, trainers)
            self.log.metrics.sync()
            began = time.monotonic()
            trainers.begin_save(self.checkpoints, state)
            self.start_clock()
            self._stall_seconds = self._since - began
            self._saving = Checkpoint(self.checkpoints.folder(state.step), state)

    def _finish_save(self, trainers: TrainerGroup, wait: bool) -> None:
        with self.stopper.held():
            if self._saving is None or not trainers.is_saved(wait):
                return
            saved = self.saved = self._saving
            self._saving = None
            self._writing_seconds = time.monotonic() - self._since
            for step in [step for step in self._stopgaps if step < saved.state.step]:
                self.checkpoints.remove(step)
                self._stopgaps.remove(step)
        if self._is_to_be_scored(saved.state.step):
            self.scores.after_save(saved)
        if saved.state.step not in self._stopgaps:
            self.checkpoints.prune(saved.state.step, self.train.keep_checkpoints, self.scores.steps_in_use())
