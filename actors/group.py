"""The trainers, as the driver sees them. Any failure is a Fault of the whole group."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from actors.faults import Fault, describe
from actors.placement import Seat, single_node
from pipeline.checkpoint import Checkpoint
from pipeline.errors import require

MEMORY_CURE = "Lower train.row_blocks, train.anchors or train.row_tokens, or set train.activation_checkpointing=true."


class TrainerGroup:
    def __init__(self, seats: list[Seat], timeout: float, actor_class: type, setup: object) -> None:
        self._actors = [seat.start(actor_class, setup, rank, len(seats)) for rank, seat in enumerate(seats)]
        self._timeout, self._progress = timeout, time.monotonic()
        self._calls: list[deque[Any]] = [deque() for _ in seats]
        self._rows: set[Any] = set()
        self._scratch: list[Path] = []

    def __len__(self) -> int:
        return len(self._actors)

    def __enter__(self) -> "TrainerGroup":
        return self

    def __exit__(self, *error: object) -> None:
        for actor in self._actors:
            ray.kill(actor)
        for file in self._scratch:
            file.unlink(missing_ok=True)

    def join(self, output_dir: Path, checkpoint: Checkpoint | None, wait: Callable[[list[Any]], None]) -> None:
        marker, meeting, token = output_dir / ".trainers", output_dir / ".rendezvous", secrets.token_hex(8)
        self._scratch = [marker, meeting]
        meeting.unlink(missing_ok=True)
        marker.write_text(token)
        blind = [rank for rank, sees in enumerate(self.on_each("reads", wait, lambda _: (marker, token))) if not sees]
        require(not blind, f"Trainers {blind} do not see {output_dir}. Put output_dir on storage that all nodes share.")
        rendezvous = f"file://{meeting}" if single_node() else self.on_each("free_address", wait, lambda _: ())[0]
        self.on_each("join", wait, lambda _: (rendezvous, self._timeout, checkpoint))

    def accumulate(self, rank: int, *arguments: object) -> None:
        self._rows.add(self._send(rank, "accumulate", arguments))

    def on_each(
        self, method: str, wait: Callable[[list[Any]], None], arguments: Callable[[int], tuple[Any, ...]]
    ) -> list[Any]:
        """Call every rank with its `arguments`, and pass the time in `wait` until all have answered."""
        refs = [self._send(rank, method, arguments(rank)) for rank in range(len(self))]
        while running := self.running():
            wait(running)
        return ray.get(refs)

    def running(self) -> list[Any]:
        """Each rank's oldest unfinished call. Raises if any call has failed, or none has ended for too long."""
        for rank, calls in enumerate(self._calls):
            while calls and ray.wait([calls[0]], timeout=0)[0]:
                try:
                    ray.get(calls[0])
                except RayError as error:
                    raise describe(error, f"trainer {rank}", MEMORY_CURE, None) from error
                self._rows.discard(calls.popleft())
                self._progress = time.monotonic()
        running = [calls[0] for calls in self._calls if calls]
        if running and time.monotonic() - self._progress > self._timeout:
            raise Fault(f"the trainers gave no answer within cluster.timeout={self._timeout:g} seconds")
        return running

    @property
    def rows_in_hand(self) -> int:
        return len(self._rows)

    def idle_share(self) -> float:
        return sum(not calls for calls in self._calls) / len(self)

    def _send(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Any:
        if not any(self._calls):
            self._progress = time.monotonic()
        self._calls[rank].append(getattr(self._actors[rank], method).remote(*arguments))
        return self._calls[rank][-1]
