"""A run's figures, and the files that they are logged in."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from actors.trainer import StepResult
from pipeline.files import replacing, sync


class StepLog:
    """JSON Lines with one row a step, which can be wound back to a checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def rows(self) -> list[dict[str, Any]]:
        lines = self._path.read_text(errors="replace").splitlines(keepends=True) if self._path.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]

    def rewind(self, step: int) -> None:
        if self._path.exists():
            with replacing(self._path) as file:
                file.write_text("".join(json.dumps(row) + "\n" for row in self.rows() if row["step"] <= step))

    def add(self, row: dict[str, Any]) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of the log."""
        sync(self._path)


def step_figures(results: list[StepResult]) -> dict[str, Any]:
    """The figures of a step, from its ranks'. A skipped step has no loss."""
    if not results[0].applied:
        return {"loss": None, "skipped": True}
    names = dict.fromkeys(name for result in results for name in result.sums)
    sums = {name: np.sum([result.sums[name] for result in results if result.sums], 0) for name in names}
    overlap, survival, valid = (sums.pop(name) for name in ("overlap", "survival", "valid"))
    return {
        **{name: float(value) for name, value in sums.items()},
        "skipped": False,
        "gradient_norm": results[0].gradient_norm,
        "expected_accept_length": float(1 + (survival / np.maximum(valid, 1)).sum()),
        "acceptance_by_position": (overlap / np.maximum(valid, 1)).tolist(),
    }


def time_spent(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the steps' time went, and which side would gain from more GPUs."""
    total, starved, blocked = (
        math.fsum(row[name] for row in rows) for name in ("seconds", "trainer_wait", "capturer_wait")
    )
    trainers, capturers = starved / (total or 1), blocked / (total or 1)
    side = "neither" if abs(trainers - capturers) < 0.1 else "capture" if trainers > capturers else "training"
    advice = {
        "neither": "The two sides are in balance.",
        "capture": "Capture needs more GPUs: raise cluster.capturers, or cache.budget_gb if samples repeat.",
        "training": "Training needs more GPUs: raise cluster.trainers.",
    }
    waits = f"Trainers waited for features {trainers:.0%} of the time, and capturers for room {capturers:.0%}."
    return {
        "seconds": total,
        "trainer_wait_share": trainers,
        "capturer_wait_share": capturers,
        "bottleneck": side,
        "verdict": f"{waits} {advice[side]}",
    }
