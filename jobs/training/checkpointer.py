"""Save checkpoints while training goes on, one at a time, and offer each to be scored."""

from dataclasses import dataclass

from actors.trainer_group import TrainerGroup
from jobs.config.schema import TrainSettings
from jobs.reporting.console import warn
from jobs.reporting.tracking import RunLog
from jobs.training.held_out import Scores
from jobs.training.stopping import Stopper
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState


@dataclass
class Checkpointer:
    checkpoints: Checkpoints
    train: TrainSettings
    last_step: int
    scores: Scores
    log: RunLog
    stopper: Stopper
    saved: Checkpoint | None = None  # the latest that is on disk
    _saving: Checkpoint | None = None

    def is_due(self, step: int) -> bool:
        return step % self.train.checkpoint_every == 0 or self._is_to_be_scored(step)

    def begin_save(self, state: RunState, trainers: TrainerGroup) -> None:
        """Stop training only for as long as it takes to copy the weights."""
        with self.stopper.held():
            self._finish_save(trainers, wait=True)
            if self._is_to_be_scored(state.step):
                self.scores.before_save(state.step, trainers)
            self.log.metrics.sync()
            trainers.begin_save(self.checkpoints, state)
            self._saving = Checkpoint(self.checkpoints.folder(state.step), state)

    def collect(self, trainers: TrainerGroup, wait: bool) -> None:
        """Take the checkpoint and the score that are under way, if they are ready. `wait` waits for the checkpoint."""
        self._finish_save(trainers, wait)
        self.scores.collect(wait=False)

    def save_now(self, state: RunState, trainers: TrainerGroup) -> None:
        with self.stopper.held():
            latest = self._saving or self.saved
            if state.step > (latest.state.step if latest else 0):
                self.begin_save(state, trainers)
            self._finish_save(trainers, wait=True)

    def fall_back(self) -> Checkpoint | None:
        """Forget what lost trainers were saving, and return the latest checkpoint that is whole."""
        self._saving = None
        self.saved = self.checkpoints.latest(warn)
        return self.saved

    def _is_to_be_scored(self, step: int) -> bool:
        return step == self.last_step or self.scores.is_due(step)

    def _finish_save(self, trainers: TrainerGroup, wait: bool) -> None:
        with self.stopper.held():
            if self._saving is None or not trainers.is_saved(wait):
                return
            saved = self.saved = self._saving
            self._saving = None
        if self._is_to_be_scored(saved.state.step):
            self.scores.after_save(saved)
        self.checkpoints.prune(saved.state.step, self.train.keep_checkpoints, self.scores.steps_in_use())
