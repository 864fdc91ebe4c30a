"""Keep the held-out scores while the run goes on, and mark the best checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

from actors.trainer_group import TrainerGroup
from jobs.reporting.console import say, warn
from jobs.reporting.tracking import RunLog
from jobs.training.prompts import Prompts
from jobs.training.scorers import Scorer
from pipeline.decoding.statistics import Score
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoint, Checkpoints, DamagedCheckpoint


@dataclass
class Scores:
    scorer: Scorer | None  # None in a run that is not scored, or no longer
    every: int
    prompts: Prompts
    checkpoints: Checkpoints
    log: RunLog

    def is_due(self, step: int) -> bool:
        return self.scorer is not None and step % self.every == 0

    def catch_up(self, step: int) -> None:
        """Score the checkpoints up to `step` that a stopped job saved and did not score."""
        self._mark_best()  # a job may have been killed between a checkpoint and its link
        for saved in self.checkpoints.steps():
            if saved <= step and self.is_due(saved) and not self._is_scored(saved):
                with suppress(DamagedCheckpoint):
                    self.after_save(self.checkpoints.open(saved))

    def before_save(self, step: int, trainers: TrainerGroup) -> None:
        with self._giving_up_on_failure():
            if self.scorer and not self._is_scored(step) and (score := self.scorer.before_save(step, trainers)):
                self._add(score)

    def after_save(self, checkpoint: Checkpoint) -> None:
        self.collect(wait=True)
        self._mark_best()
        if self.scorer and not self._is_scored(checkpoint.state.step):
            self.scorer.after_save(checkpoint)

    def collect(self, wait: bool) -> None:
        with self._giving_up_on_failure():
            if self.scorer and (score := self.scorer.collect(wait)):
                self._add(score)
                self._mark_best()

    def steps_in_use(self) -> list[int]:
        return self.scorer.steps_in_use() if self.scorer else []

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            warn(f"Training goes on, but its checkpoints are no longer scored. {error}")
            self.scorer = None

    def _is_scored(self, step: int) -> bool:
        return any(score.step == step for score in self.log.scores.read())

    def _mark_best(self) -> None:
        saved = self.checkpoints.steps()
        scores = [score for score in self.log.scores.read() if score.step in saved]
        if scores:
            self.checkpoints.mark_best(max(scores, key=lambda score: score.accept_length).step)

    def _add(self, score: Score) -> None:
        self.log.scores.add({**asdict(score), "prompts_trained_on": self.prompts.trained_on})
        self.log.tracker.score(self.prompts.section, score)
        say(
            f"Step {score.step} on {self.prompts.description}: accepted length {score.accept_length:.2f}; "
            f"expected {score.expected_greedy:.2f} greedy and {score.expected_sampled:.2f} at temperature 1."
        )
