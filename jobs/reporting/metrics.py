"""A run's step metrics and its summary, and the files that steps and scores are logged in."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from actors.trainer import StepResult
from jobs.reporting.clock import WholeTime
from jobs.reporting.console import counted, warn
from jobs.reporting.data_use import DataUse
from jobs.reporting.serving import LoggedRequests
from pipeline.decoding.statistics import Score
from pipeline.files import replacing, sync
from pipeline.serving.figures import Comparison, Deploy, SpeedUnderLoad, Tried
from pipeline.serving.pair import ServingBudget

BALANCED = 0.1  # the difference between the two sides' shares of waiting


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


@dataclass(frozen=True)
class TimeSpent:
    seconds: float
    trainer_wait_share: float
    capturer_wait_share: float
    bottleneck: str
    verdict: str


@dataclass(frozen=True)
class Measured:
    """What a run's summary repeats of its measurement. The defaults are those of a run that has none."""

    deploy: Deploy = "unclear"
    deploy_reason: str = "Nothing was measured for this export. `blockdraft eval` measures it."
    command: str | None = None
    accept_length: float | None = None
    accept_length_interval: list[float] | None = None
    prompts_trained_on: int | None = None
    speed: list[SpeedUnderLoad] = field(default_factory=list)
    tried: list[Tried] = field(default_factory=list)
    against: list[Comparison] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunSummary(Measured, TimeSpent):
    """The fields are the keys of a run's summary.json."""

    steps: int
    skipped_steps: int
    train_samples: int
    whole_time: WholeTime
    data: DataUse
    logged_requests: LoggedRequests
    start_up_check: str | None = None  # what it left out, and why
    serving: ServingBudget | None = None  # only on GPUs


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


def time_spent(steps: list[StepMetrics], on_gpus: bool) -> TimeSpent:
    """Say where the steps' time went, and which side would gain from more actors."""
    seconds = math.fsum(metrics.seconds for metrics in steps)
    trainers = math.fsum(metrics.trainer_wait for metrics in steps) / (seconds or 1)
    capturers = math.fsum(metrics.capturer_wait for metrics in steps) / (seconds or 1)
    if abs(trainers - capturers) < BALANCED:
        side = "neither"
        advice = "The two sides are in balance."
    elif trainers > capturers:
        side = "capture"
        advice = "Capture needs more GPUs: raise cluster.capturers." if on_gpus else "Capture is the slower side."
        advice += " If samples repeat, cache.budget_gb spares it work."
    else:
        side = "training"
        advice = "Training needs more GPUs: raise cluster.trainers." if on_gpus else "Training is the slower side."
    waits = f"Trainers waited for features {trainers:.0%} of the time, and capturers for room {capturers:.0%}."
    return TimeSpent(seconds, trainers, capturers, side, f"{waits} {advice}")
