"""A run's figures, written to metrics.jsonl and to W&B."""

import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from actors.trainer import StepResult
from jobs.settings import Settings
from pipeline.errors import UserError, first_line
from pipeline.files import replacing, sync

# Where each figure goes in W&B, whose sections follow the part before the slash.
PANELS = {
    "expected_accept_length": "acceptance/expected_length",
    "learning_rate": "optimizer/learning_rate",
    "gradient_norm": "optimizer/gradient_norm",
    "skipped": "optimizer/skipped",
    "tokens_per_second": "speed/tokens_per_second",
    "seconds": "speed/step_seconds",
    "trainer_wait": "speed/trainer_wait_seconds",
    "capturer_wait": "speed/capturer_wait_seconds",
    "cached_share": "speed/cached_share",
    "loss": "loss/total",
}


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


class Tracker:
    def __init__(self, settings: Settings, folder: Path, run_id: str) -> None:
        self.metrics = StepLog(folder / "metrics.jsonl")
        self._stages, self._last_step, self._wandb = list(settings.schedule.stages), 0, None
        chosen = settings.wandb
        if chosen.mode == "disabled":
            return
        if chosen.mode == "offline":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        try:
            self._wandb = wandb.init(
                project=chosen.project,
                entity=chosen.entity,
                name=chosen.name or folder.name,
                id=run_id,
                resume="allow" if chosen.mode == "online" else None,
                mode=chosen.mode,
                dir=folder,
                config=asdict(settings),
                settings=wandb.Settings(silent=chosen.mode == "offline", console="off"),
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B cannot start ({first_line(error)}). Set WANDB_API_KEY, or wandb.mode=offline."
            ) from error
        self._wandb.define_metric("held_out/*", step_metric="held_out/step")

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if self._wandb is not None:
            self._wandb.finish(exit_code=int(kind is not None))

    def step(self, row: dict[str, Any]) -> None:
        self.metrics.add(row)
        if self._wandb is None or row["step"] <= self._last_step:  # a step done again has the same figures
            return
        panels = {PANELS[name]: float(value) for name, value in row.items() if name in PANELS and value is not None}
        panels |= {name.replace("_", "/", 1): value for name, value in row.items() if name.startswith("loss_")}
        panels |= {
            f"acceptance/position_{k:02d}": share for k, share in enumerate(row.get("acceptance_by_position", ()), 1)
        }
        self._wandb.log({**panels, "optimizer/stage": self._stages.index(row["stage"])}, step=row["step"])
        self._last_step = row["step"]

    def held_out(self, row: dict[str, Any]) -> None:
        if self._wandb is not None:
            self._wandb.log({f"held_out/{name}": value for name, value in row.items()}, commit=False)

    def result(self, summary: dict[str, Any] | None, report: Path) -> None:
        if self._wandb is None:
            return
        import wandb

        panels = {"result/report": wandb.Html(report.read_text(encoding="utf-8"), inject=False)}
        if summary is not None:
            shares = wandb.Table(
                ["position", "accepted"], [list(pair) for pair in enumerate(summary["acceptance_by_position"], 1)]
            )
            panels["result/by_position"] = wandb.plot.bar(shares, "position", "accepted", "Acceptance by position")
            panels |= {f"result/{name}": summary[name] for name in ("accept_length", "speedup") if summary[name]}
        self._wandb.log(panels)


def time_spent(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the steps' time went, and which side would gain from more GPUs."""
    total, starved, blocked = (
        math.fsum(row[name] for row in rows) for name in ("seconds", "trainer_wait", "capturer_wait")
    )
    trainers, capturers = starved / (total or 1), blocked / (total or 1)
    side = "neither" if max(trainers, capturers) < 0.1 else "capture" if trainers > capturers else "training"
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
