"""The trainers, as the driver sees them."""

import secrets
from concurrent.futures import Future
from pathlib import Path

from actors.runtime.actor import Actor, Ref
from actors.runtime.capacity import single_node
from actors.runtime.group import Group
from actors.runtime.placement import Placement
from actors.trainer import StepResult, Trainer, TrainerSetup
from pipeline.data.sampling.feeds import Feed
from pipeline.errors import require
from pipeline.losses.terms import Denominators, Objective
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState

MARKER = ".trainers"
RENDEZVOUS = ".rendezvous"


class TrainerGroup(Group[Trainer]):
    def __init__(
        self, placements: list[Placement], timeout: float, setup: TrainerSetup, kind: type[Trainer] = Trainer
    ) -> None:
        ranks = len(placements)
        super().__init__([Actor(place, kind, setup, rank, ranks) for rank, place in enumerate(placements)], timeout)
        self.placements = placements
        self.setup = setup
        self._handed_over = [0] * ranks  # micro-batches, in this step
        self._scratch: list[Path] = []

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for file in self._scratch:
            file.unlink(missing_ok=True)

    def join(self, output_dir: Path, checkpoint: Checkpoint | None) -> None:
        """Form the process group, and load the checkpoint or the first weights."""
        marker = output_dir / MARKER
        meeting = output_dir / RENDEZVOUS
        self._scratch = [marker, meeting]
        meeting.unlink(missing_ok=True)
        token = secrets.token_hex(8)
        marker.write_text(token)
        blind = [rank for rank, sees in enumerate(self.on_each(Trainer.reads, marker, token)) if not sees]
        require(not blind, f"Trainers {blind} do not see {output_dir}. Put output_dir on storage that all nodes share.")
        rendezvous = meeting if single_node() else self.on_each(Trainer.free_address)[0]
        self.on_each(Trainer.join, rendezvous, self.timeout, checkpoint)

    def accumulate(
        self,
        rank: int,
        feed: Feed,
        objective: Objective,
        totals: Denominators,
        whole_head: bool,
        captures: list[Ref],
        finite: bool,
    ) -> Future[None]:
        """Have one rank add a micro-batch's gradient, without waiting for it."""
        self._handed_over[rank] += 1
        arguments = (feed.batch, feed.pieces(), finite, objective, totals, whole_head)
        return self.send(rank, Trainer.accumulate, *arguments, *captures)  # Ray fetches no reference inside a list

    def apply(self, learning_rate: float) -> list[StepResult]:
        """Sum the gradients over the ranks, and update the weights."""
        calls = [self.send(rank, Trainer.apply, count, learning_rate) for rank, count in enumerate(self._handed_over)]
        self._handed_over = [0] * len(self)
        return self.results(calls)

    def begin_save(self, checkpoints: Checkpoints, state: RunState) -> None:
        self.on_each(Trainer.begin_save, checkpoints, state)

    def is_saved(self, wait: bool) -> bool:
        return self.on_first(Trainer.is_saved, wait)
