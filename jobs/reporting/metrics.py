"""A run's step metrics, and the files that they are logged in."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from actors.trainer import StepResult
from pipeline.files import object_in, replacing, sync

Metrics = dict[str, Any]
# What the summary and the report read of each line, with its type.
STEP_FIELDS = {
    "stage": str,
    "loss": float | None,
    "expected_accept_length": float | None,
    **dict.fromkeys(("seconds", "trainer_wait", "capturer_wait", "learning_rate", "tokens_per_second"), int | float),
}
SCORE_FIELDS = dict.fromkeys(("accept_length", "expected_greedy", "expected_sampled"), int | float)
BALANCED = 0.1  # the difference between the two sides' shares of waiting


class StepLog:
    """JSON Lines with one line a step, which can be wound back to a checkpoint."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path = path
        self._fields = {"step": int, **fields}

    def read(self) -> list[Metrics]:
        """Return the lines that are whole."""
        return [metrics for metrics in map(object_in, self._lines()) if self._is_whole(metrics)]

    def damaged_lines(self) -> int:
        return len(self._lines()) - len(self.read())

    def rewind(self, step: int) -> None:
        if self.path.exists():
            kept = {metrics["step"]: metrics for metrics in self.read() if metrics["step"] <= step}
            with replacing(self.path) as file:
                file.write_text("".join(json.dumps(metrics) + "\n" for metrics in kept.values()))

    def add(self, metrics: Metrics) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def sync(self) -> None:
        """Put it on disk, before a checkpoint, so that a power cut cannot leave that ahead of the log."""
        sync(self.path)

    def _lines(self) -> list[bytes]:
        """Leave out a last line that a kill cut short."""
        *ended, _ = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        return ended

    def _is_whole(self, metrics: Metrics) -> bool:
        values = {name: metrics.get(name) for name in self._fields}
        is_finite = all(math.isfinite(value) for value in values.values() if isinstance(value, float))
        return is_finite and all(isinstance(values[name], kind) for name, kind in self._fields.items())


def loss_metrics(results: list[StepResult]) -> Metrics:
    """Add the ranks' results up. A skipped step has no loss."""
    first = results[0]
    if not first.applied:
        return {"loss": None, "skipped": True}
    with_work = [result.sums for result in results if result.sums]
    sums = {name: np.sum([own[name] for own in with_work], 0) for name in with_work[0]}
    overlap = sums.pop("overlap")
    survival = sums.pop("survival")
    valid = np.maximum(sums.pop("valid"), 1)
    return {
        **{name: float(value) for name, value in sums.items()},
        "skipped": False,
        "gradient_norm": first.gradient_norm,
        "expected_accept_length": float(1 + (survival / valid).sum()),
        "acceptance_by_position": (overlap / valid).tolist(),
    }


def time_spent(steps: list[Metrics], on_gpus: bool) -> dict[str, Any]:
    """Say where the steps' time went, and which side would gain from more actors."""
    seconds = math.fsum(metrics["seconds"] for metrics in steps)
    trainers = math.fsum(metrics["trainer_wait"] for metrics in steps) / (seconds or 1)
    capturers = math.fsum(metrics["capturer_wait"] for metrics in steps) / (seconds or 1)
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
    return {
        "seconds": seconds,
        "trainer_wait_share": trainers,
        "capturer_wait_share": capturers,
        "bottleneck": side,
        "verdict": f"{waits} {advice}",
    }
