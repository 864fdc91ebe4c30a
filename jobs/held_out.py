"""Score checkpoints on held-out prompts while the run goes on, and keep the best."""

from contextlib import suppress

from actors.pool import Call, Pool
from jobs.console import say, warn
from jobs.metrics import StepLog
from jobs.tracking import Tracker
from pipeline.checkpoint import Checkpoint, Checkpoints, DamagedCheckpoint, open_checkpoint
from pipeline.errors import UserError


class HeldOutScores:
    """One checkpoint is scored at a time. Without a pool, nothing is."""

    def __init__(self, pool: Pool | None, checkpoints: Checkpoints, history: StepLog, tracker: Tracker) -> None:
        self._pool, self._checkpoints, self._history, self._tracker = pool, checkpoints, history, tracker
        self._call: Call | None = None
        self.in_use: list[int] = []  # the step whose checkpoint must not be pruned yet

    def __bool__(self) -> bool:
        return self._pool is not None

    def try_evaluator(self) -> None:
        if self._pool is None:
            return
        try:
            self._pool.result(self._pool.submit("load"))
        except UserError as error:
            raise UserError(f"Checkpoints cannot be scored. {error} Or set eval.every=0 to train unscored.") from error

    def catch_up(self, step: int, every: int) -> None:
        """Score what a stopped job saved for scoring, up to `step`, and did not get to."""
        scored = {row["step"] for row in self._history.rows()}
        for saved in self._checkpoints.steps() if self else ():
            if saved <= step and saved % every == 0 and saved not in scored:
                with suppress(DamagedCheckpoint):
                    self.submit(open_checkpoint(self._checkpoints.folder(saved)))

    def submit(self, checkpoint: Checkpoint) -> None:
        self.collect(wait=True)
        if self._pool is not None and all(row["step"] != checkpoint.state.step for row in self._history.rows()):
            self._call, self.in_use = self._pool.submit("score", checkpoint), [checkpoint.state.step]

    def collect(self, wait: bool = False) -> None:
        if self._pool is None or self._call is None:
            return
        try:
            self._pool.wait(seconds=0)
            if not (wait or self._call.done):
                return
            row = self._pool.result(self._call)
        except UserError as error:
            warn(f"Training goes on, but its checkpoints are no longer scored. {error}")
            self._pool, self._call, self.in_use = None, None, []
            return
        if all(row["accept_length"] > other["accept_length"] for other in self._history.rows()):
            self._checkpoints.mark_best(row["step"])
        self._history.add(row)
        self._tracker.held_out(row)
        self._call, self.in_use = None, []
        say(
            f"Step {row['step']} on held-out prompts: accepted length {row['accept_length']:.2f}; expected "
            f"{row['expected_greedy']:.2f} greedy and {row['expected_sampled']:.2f} at temperature 1."
        )
