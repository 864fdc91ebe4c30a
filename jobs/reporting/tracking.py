"""Send a run's metrics to W&B, which gets no prompt and no secret."""

import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from actors.runtime.environment import environment
from jobs.config.schema import WandbSettings
from jobs.config.secrets import without_text
from jobs.config.values import Values
from jobs.reporting.console import warn
from jobs.reporting.metrics import StepLog, StepMetrics
from pipeline.decoding.statistics import Score
from pipeline.errors import UserError, first_line
from pipeline.serving.figures import Measurement

LINKS = ("latest-run", "debug.log", "debug-internal.log")  # W&B replaces whatever has these names
PRIVATE = re.compile("<!-- private -->.*?<!-- /private -->", re.S)  # the parts of the report that may quote records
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


def check_tracking(chosen: WandbSettings) -> None:
    """Refuse a key that W&B's server does not take, without starting a run there."""
    if chosen.mode != "online":
        return
    import wandb

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            with environment({"TMPDIR": scratch, "WANDB_MODE": chosen.mode}):
                has_key = wandb.login(verify=True)
        except Exception as error:  # its own errors, pydantic's, and those of the socket to its process
            raise _cannot_start(first_line(error)) from error
        finally:
            _end_service()
    if not has_key:
        raise _cannot_start("there is no key")


def _cannot_start(cause: str) -> UserError:
    return UserError(f"W&B cannot start ({cause}). Check wandb.* and WANDB_API_KEY, or set wandb.mode=offline.")


class Tracker:
    """Charts run along our own `step`. W&B's holds one value of each key, and cannot go back after a restart."""

    def __init__(self, chosen: WandbSettings, folder: Path, run_id: str, config: Values) -> None:
        """Start or resume the W&B run. `config` is the masked view of the settings."""
        self._stages = list(config["schedule"]["stages"])
        self._last_step = 0
        self._run = None
        self._cleanup = ExitStack()
        if chosen.mode == "disabled":
            return
        try:
            self._run = self._start(WandbSettings(**config["wandb"]), folder, run_id, config)
        except Exception as error:  # its own errors, pydantic's, and those of the socket to its process
            self._cleanup.close()
            raise _cannot_start(first_line(error)) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._send("finish", exit_code=0 if kind is None else 1)
        self._cleanup.close()

    def step(self, metrics: StepMetrics) -> None:
        if metrics.step <= self._last_step:  # a step done again has the same metrics
            return
        self._last_step = metrics.step
        panels: dict[str, float] = {"step": metrics.step, "optimizer/stage": self._stages.index(metrics.stage)}
        for name, value in metrics.as_line().items():
            if name in PANELS and value is not None:
                panels[PANELS[name]] = float(value)
            elif name.startswith("loss_"):
                panels[name.replace("_", "/", 1)] = value
        for position, share in enumerate(metrics.acceptance_by_position or (), 1):
            panels[f"acceptance/position_{position:02d}"] = share
        self._send("log", panels)

    def score(self, section: str, score: Score) -> None:
        self._send("define_metric", f"{section}/*", step_metric=f"{section}/step")
        self._send("log", {f"{section}/{name}": value for name, value in asdict(score).items()})

    def result(self, measured: Measurement | None, report: Path) -> None:
        if self._run is None:
            return
        import wandb

        page = report.read_text(encoding="utf-8")
        panels: dict[str, Any] = {"result/report": wandb.Html(PRIVATE.sub("", page), inject=False)}
        if measured is not None:
            positions = [list(pair) for pair in enumerate(measured.acceptance_by_position, 1)]
            shares = wandb.Table(["position", "accepted"], positions)
            panels["result/by_position"] = wandb.plot.bar(shares, "position", "accepted", "Acceptance by position")
            for name in ("accept_length", "speedup", "prompts_trained_on"):
                if value := getattr(measured, name):
                    panels[f"result/{name}"] = value
            panels |= {f"result/speedup_at_{one.concurrency}": one.speedup for one in measured.speed}
        self._send("log", panels)

    def _start(self, chosen: WandbSettings, folder: Path, run_id: str, config: Values) -> Any:
        if chosen.mode == "offline":
            self._cleanup.enter_context(environment({"WANDB_ERROR_REPORTING": "false"}))
        import wandb

        # W&B records the command line, and its process leaves folders in TMPDIR.
        self._cleanup.callback(setattr, sys, "argv", sys.argv)
        sys.argv = sys.argv[:1]
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._cleanup.callback(_end_service)
        links = [folder / "wandb" / name for name in LINKS]
        may_link = all(link.is_symlink() or not os.path.lexists(link) for link in links)
        # Text for the chat template is a part of every prompt.
        data = {**config["data"], "template_options": without_text(config["data"]["template_options"])}
        # The console shows prompts, and the diff that comes with the code may hold a file of them.
        options = wandb.Settings(silent=chosen.mode == "offline", console="off", save_code=False, symlink=may_link)
        with environment({"TMPDIR": scratch}):
            run = wandb.init(
                project=chosen.project,
                entity=chosen.entity,
                name=chosen.name or folder.name,
                group=chosen.group,
                tags=chosen.tags,
                id=run_id,
                resume="allow",
                mode=chosen.mode,
                dir=folder,
                config={**config, "data": data},
                settings=options,
            )
        run.define_metric("*", step_metric="step", step_sync=False)
        return run

    def _send(self, method: str, *arguments: object, **options: object) -> None:
        """Call W&B, whose process may be gone: `ray job stop` ends it first. That must not cost a checkpoint."""
        if self._run is None:
            return
        try:
            getattr(self._run, method)(*arguments, **options)
        except Exception as error:  # its own errors, and those of the socket to its process
            self._run = None
            warn(f"W&B has stopped taking metrics ({first_line(error)}). metrics.jsonl goes on.")


@dataclass(frozen=True)
class RunLog:
    """Where a run's figures go."""

    metrics: StepLog[StepMetrics]
    scores: StepLog[Score]
    tracker: Tracker


def _end_service() -> None:
    """End W&B's process now. At exit, W&B would print a traceback if it had died."""
    import wandb

    with suppress(Exception):
        wandb.teardown()
