"""Score the drafter on held-out prompts while the run goes on, and keep the best checkpoint."""

from contextlib import suppress

from actors.evaluator import Evaluator
from actors.runtime.pool import Call, Pool
from actors.trainer_group import TrainerGroup
from jobs.reporting.console import say, warn
from jobs.reporting.metrics import Metrics, StepLog
from jobs.reporting.tracking import Tracker
from jobs.training.run import Prompts
from jobs.training.walk import Walk
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoint, Checkpoints, DamagedCheckpoint, open_checkpoint


class Scores:
    """The trainers score their weights before they save them, or else an evaluator scores the checkpoints in turn."""

    def __init__(
        self, prompts: Prompts, every: int, checkpoints: Checkpoints, history: StepLog, tracker: Tracker
    ) -> None:
        self._prompts = prompts
        self._every = every
        self._checkpoints = checkpoints
        self._history = history
        self._tracker = tracker
        self._walk: Walk | None = None
        self._pool: Pool[Evaluator] | None = None
        self._call: Call[Metrics] | None = None
        self.in_use: list[int] = []  # the step whose checkpoint must not be pruned yet

    def start_walking(self, walk: Walk) -> None:
        self._walk = walk
        self._mark_best()  # a job may have been killed between a checkpoint and its link

    def start_evaluator(self, pool: Pool[Evaluator], step: int) -> None:
        """Try the evaluator, and score what a stopped job saved for scoring, up to `step`, and did not get to."""
        self._pool = pool
        try:
            pool.result(pool.submit(Evaluator.load))
        except UserError as error:
            raise UserError(f"Checkpoints cannot be scored. {error} Or set eval.every=0 to train unscored.") from error
        for saved in self._checkpoints.steps():
            if saved <= step and self.is_due(saved) and not self._is_scored(saved):
                with suppress(DamagedCheckpoint):
                    self.submit(open_checkpoint(self._checkpoints.folder(saved)))

    def is_due(self, step: int) -> bool:
        return (self._pool is not None or self._walk is not None) and step % self._every == 0

    def score_weights(self, step: int, trainers: TrainerGroup) -> None:
        """Have the trainers score the weights that they are about to save."""
        if self._walk is None or self._is_scored(step):
            return
        try:
            self._add({"step": step, **self._walk.score(trainers)})
        except UserError as error:
            warn(f"Training goes on, but its checkpoints are no longer scored. {error}")
            self._walk = None

    def submit(self, checkpoint: Checkpoint) -> None:
        """Take a checkpoint that is on disk."""
        self.collect(wait=True)
        self._mark_best()
        if self._pool is not None and not self._is_scored(checkpoint.state.step):
            self._call = self._pool.submit(Evaluator.score, checkpoint)
            self.in_use = [checkpoint.state.step]

    def collect(self, wait: bool = False) -> None:
        if self._pool is None or self._call is None:
            return
        try:
            self._pool.wait(seconds=0)
            if not (wait or self._call.done):
                return
            score = self._pool.result(self._call)
        except UserError as error:
            warn(f"Training goes on, but its checkpoints are no longer scored. {error}")
            self._pool = None
        else:
            self._add(score)
            self._mark_best()
        self._call = None
        self.in_use = []

    def _is_scored(self, step: int) -> bool:
        return any(score["step"] == step for score in self._history.read())

    def _mark_best(self) -> None:
        saved = self._checkpoints.steps()
        scores = [score for score in self._history.read() if score["step"] in saved]
        if scores:
            self._checkpoints.mark_best(max(scores, key=lambda score: score["accept_length"])["step"])

    def _add(self, score: Metrics) -> None:
        self._history.add({**score, "prompts_trained_on": self._prompts.trained_on})
        self._tracker.score(self._prompts.section, score)
        say(
            f"Step {score['step']} on {self._prompts.description}: accepted length {score['accept_length']:.2f}; "
            f"expected {score['expected_greedy']:.2f} greedy and {score['expected_sampled']:.2f} at temperature 1."
        )
