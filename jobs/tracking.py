"""Send each step's figures to metrics.jsonl and to W&B."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.console import warn
from jobs.metrics import StepLog
from jobs.settings import Settings
from pipeline.errors import UserError, first_line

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
        self._send("finish", exit_code=int(kind is not None))

    def step(self, row: dict[str, Any]) -> None:
        self.metrics.add(row)
        if row["step"] <= self._last_step:  # a step done again has the same figures
            return
        panels = {PANELS[name]: float(value) for name, value in row.items() if name in PANELS and value is not None}
        panels |= {name.replace("_", "/", 1): value for name, value in row.items() if name.startswith("loss_")}
        panels |= {
            f"acceptance/position_{k:02d}": share for k, share in enumerate(row.get("acceptance_by_position", ()), 1)
        }
        self._send("log", {**panels, "optimizer/stage": self._stages.index(row["stage"])}, step=row["step"])
        self._last_step = row["step"]

    def held_out(self, row: dict[str, Any]) -> None:
        self._send("log", {f"held_out/{name}": value for name, value in row.items()}, commit=False)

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
        self._send("log", panels)

    def _send(self, method: str, *arguments: object, **options: object) -> None:
        """W&B's own process can die, and `ray job stop` ends it first. That must not cost a checkpoint or the run."""
        if self._wandb is None:
            return
        try:
            getattr(self._wandb, method)(*arguments, **options)
        except Exception as error:  # its own errors, and those of the socket to its process
            self._wandb = None
            warn(f"W&B has stopped taking figures ({first_line(error)}). metrics.jsonl goes on.")
