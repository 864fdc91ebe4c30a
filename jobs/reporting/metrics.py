"""A run's step metrics, and the files that steps and scores are logged in."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from actors.trainer import StepResult
from jobs.reporting.console import counted, warn
from pipeline.decoding.statistics import Score
from pipeline.files import replacing, sync


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    """The fields are the keys of metrics.jsonl. A skipped step has no loss, norm or acceptance."""

    step: int
    stage: str
    loss: float | None = None
    terms: dict[str, float] = field(default_factory=dict)  # each is a key of its own, `loss_TERM`
    skipped: bool
    gradient_norm: float | None = None
    expected_accept_length: float | None = None
    acceptance_by_position: list[float] | None = None
    learning_rate: float
    tokens: int  # of the step's samples, each with its whole prompt
    target_tokens: int | None = None  # that the target computed
    shipped_tokens: int | None = None  # the rows of states that the trainers read
    blocks: int | None = None
    tokens_per_second: float
    seconds: float
    trainer_wait: float
    capturer_wait: float
    cached_share: float
    nodes: int | None = None
    local_share: float | None = None

    def as_line(self) -> dict[str, Any]:
        line = {name: value for name, value in asdict(self).items() if value is not None or name == "loss"}
        terms = line.pop("terms")
        return line | terms


Entry = TypeVar("Entry", StepMetrics, Score)


class StepLog(Generic[Entry]):
    """JSON Lines with one line a step, which can be wound back to a checkpoint."""

    def __init__(self, path: Path, kind: type[Entry]) -> None:
        self.path = path
        # Pydantic takes a config for a union, but not for a bare dataclass.
        optional: Any = kind | None
        self._reader = TypeAdapter(optional, config=ConfigDict(strict=True, allow_inf_nan=False))

    def read(self) -> list[Entry]:
        return [entry for entry, _ in self._whole_lines()]

    def damaged_lines(self) -> int:
        return len(self._lines()) - len(self.read())

    def rewind(self, step: int) -> None:
        if self.path.exists():
            kept = {entry.step: line + b"\n" for entry, line in self._whole_lines() if entry.step <= step}
            with replacing(self.path) as file:
                file.write_bytes(b"".join(kept.values()))

    def add(self, line: dict[str, Any]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def sync(self) -> None:
        """Put it on disk, before a checkpoint, so that a power cut cannot leave that ahead of the log."""
        sync(self.path)

    def _lines(self) -> list[bytes]:
        """Leave out a last line that a kill cut short."""
        *ended, _ = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        return ended

    def _whole_lines(self) -> Iterator[tuple[Entry, bytes]]:
        for line in self._lines():
            with suppress(ValidationError):
                if entry := self._reader.validate_json(line):
                    yield entry, line


def rewound_logs(folder: Path, step: int) -> tuple[StepLog[StepMetrics], StepLog[Score]]:
    """Open a run's logs, drop what came after its checkpoint, and say what is missing before that."""
    metrics = StepLog(folder / "metrics.jsonl", StepMetrics)
    scores = StepLog(folder / "eval" / "history.jsonl", Score)
    missing = sorted({*range(1, step + 1)} - {entry.step for entry in metrics.read()})
    if missing:
        warn(
            f"{metrics.path} is cut short or damaged: it lacks {len(missing)} of the first {step} steps, from step "
            f"{missing[0]} on. The weights are whole, but the report's curves and times leave those steps out."
        )
    if scores.damaged_lines():
        warn(f"{scores.path} has {counted(scores.damaged_lines(), 'damaged line')}. Their scores are dropped.")
    metrics.rewind(step)
    scores.rewind(step)
    return metrics, scores


def loss_metrics(results: list[StepResult]) -> dict[str, Any]:
    """Add the ranks' results up, into the fields of `StepMetrics` that come from them."""
    first = results[0]
    if not first.applied:
        return {"skipped": True}
    with_work = [result.sums for result in results if result.sums]
    sums = {name: np.sum([own[name] for own in with_work], 0) for name in with_work[0]}
    overlap = sums.pop("overlap")
    survival = sums.pop("survival")
    valid = np.maximum(sums.pop("valid"), 1)
    return {
        "loss": float(sums.pop("loss")),
        "terms": {name: float(value) for name, value in sums.items()},
        "skipped": False,
        "gradient_norm": first.gradient_norm,
        "expected_accept_length": float(1 + (survival / valid).sum()),
        "acceptance_by_position": (overlap / valid).tolist(),
    }
