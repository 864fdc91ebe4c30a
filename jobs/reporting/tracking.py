"""A folder's one W&B run, over all its phases and jobs. It gets no prompt and no secret, and never costs the work.

Each job adds a segment to the run, which begins with whatever the folder's logs have and W&B lacks.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ray

from actors.runtime.cluster import cluster_address
from actors.runtime.interrupts import STOPPED, stop_requested
from actors.runtime.turns import submission_id
from jobs.config.loading import Invocation
from jobs.config.schema import Settings
from jobs.config.secrets import masked, without_text
from jobs.config.values import Values, values_of
from jobs.folders.outputs import WANDB_RUN
from jobs.reporting.clock import Clock
from jobs.reporting.console import say, warn
from jobs.reporting.metrics import StepLog, StepMetrics
from jobs.reporting.panels import AXES, Row, result_row, score_row, step_row
from jobs.reporting.segment import Segment, Unreachable, mode_of
from pipeline.decoding.statistics import Score
from pipeline.errors import first_line
from pipeline.files import object_in, write_json
from pipeline.serving.figures import Measurement

PRIVATE = re.compile("<!-- private -->.*?<!-- /private -->", re.S)  # the parts of the report that may quote records
# What a run keeps from one job to the next, with the variable that chooses each.
KEPT = {"id": "WANDB_RUN_ID", "entity": "WANDB_ENTITY", "project": "WANDB_PROJECT", "name": "WANDB_NAME"}


class Tracker:
    """Logs a job to W&B. Enter it first, so that it finishes last, and start it once the job has passed its checks."""

    def __init__(self, invocation: Invocation) -> None:
        self.clock = Clock(invocation.folder)
        self._folder = invocation.folder
        self._place_in_sweep = invocation.written.subfolder
        self._mode = mode_of(invocation.settings.wandb)
        self._segment: Segment | None = None
        self._is_lost = False
        self._names: Values = {}
        self._config: Values = {}
        # What a new segment catches up on.
        self._noted: Row = {}
        self._logs: tuple[StepLog[StepMetrics], StepLog[Score], str] | None = None
        self._report: tuple[str, list[float]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.clock.stop()
        if self._segment is None:
            return
        is_stop = isinstance(error, KeyboardInterrupt) or stop_requested.is_set()
        try:
            if self._is_lost or not self._segment.is_alive():  # `ray job stop` signals W&B's process too
                self._segment.close()
                self._open(is_first=False)
            self._segment.finish(0 if error is None else STOPPED if is_stop else 1)
        except Exception as failure:  # W&B's own errors, and those of the socket to its process
            warn(f"W&B did not get the end of the run ({first_line(failure)}). metrics.jsonl has every step.")
        finally:
            self._segment.close()

    def start(self, run_id: str, settings: Settings, target_commit: str | None) -> None:
        """Start or resume the run. A later phase calls this again, with its own settings."""
        self.clock.keep()
        if self._mode == "disabled":
            return
        self._config = {**_shown(settings), "target_commit": target_commit, **_ray_job(settings)}
        if self._segment is not None:
            self._send(lambda segment: segment.configure(self._config))
            return
        note = self._folder / WANDB_RUN
        earlier = object_in(note.read_bytes()) if note.exists() else {}
        self._names = {"id": run_id} | {name: str(earlier[name]) for name in KEPT if name in earlier} | self._chosen()
        segment = self._open(is_first=not earlier)
        write_json(note, {name: self._names[name] for name in KEPT if name in self._names})
        say(segment.whereabouts)

    def note(self, row: Row) -> None:
        """Log figures that belong to no step."""
        self._noted |= row
        self._send(lambda segment: segment.log(row))

    def answered(self, done: int, records: int) -> None:
        share = 1000 * done // records / 1000
        if share != self._noted.get("answering/share"):
            self.note({"answering/records": done, "answering/share": share})

    def follow(self, metrics: StepLog[StepMetrics], scores: StepLog[Score], section: str) -> None:
        """Take the logs that training goes on with."""
        self._logs = (metrics, scores, section)
        if self._segment is not None and not metrics.read():  # it begins afresh, perhaps with other settings
            self._segment.latest |= dict.fromkeys(AXES.values(), 0)
        self._send_logs()

    def step(self, metrics: StepMetrics) -> None:
        if self._segment is not None:
            self._log_once("step", step_row(metrics, list(self._config["schedule"]["stages"])))

    def score(self, section: str, score: Score) -> None:
        self._log_once(AXES[section], score_row(section, score))

    def result(self, measured: Measurement | None, report: Path) -> None:
        self.note(result_row(measured))
        page = PRIVATE.sub("", report.read_text(encoding="utf-8"))
        self._report = (page, measured.acceptance_by_position if measured else [])
        self._send_report()

    def _chosen(self) -> Values:
        """Return what our keys say, or else W&B's variables. It reads its other variables itself."""
        variables = {name: os.environ.get(variable) for name, variable in KEPT.items()}
        if variables["id"] and self._place_in_sweep:  # or all its jobs would write into one run
            variables["id"] += "-" + re.sub(r"\W", "-", self._place_in_sweep)
        chosen = [*variables.items(), *self._config["wandb"].items()]
        return {name: value for name, value in chosen if value not in (None, "") and name != "mode"}

    def _open(self, is_first: bool) -> Segment:
        try:
            self._segment = Segment(self._mode, self._folder, self._names, self._config, is_first)
        except Unreachable:
            self._mode = "offline"
            self._segment = Segment(self._mode, self._folder, self._names, self._config, is_first)
            warn("W&B's server does not answer, so this job logs offline.")
        self._is_lost = False
        self._send_logs()
        if self._noted:
            self.note(self._noted)
        self._send_report()
        return self._segment

    def _send_logs(self) -> None:
        if self._segment is not None and self._logs is not None:
            metrics, scores, section = self._logs
            for entry in metrics.read():
                self.step(entry)
            for score in scores.read():
                self.score(section, score)

    def _send_report(self) -> None:
        if report := self._report:
            self._send(lambda segment: segment.log_report(*report))

    def _log_once(self, axis: str, row: Row) -> None:
        """Log the row unless W&B has its step already. A step that is done again has the same figures."""
        if self._segment is not None and row[axis] > self._segment.latest.get(axis, 0):
            self._send(lambda segment: segment.log(row))

    def _send(self, call: Callable[[Segment], None]) -> None:
        if self._segment is None or self._is_lost:
            return
        try:
            call(self._segment)
        except Exception as error:  # W&B's own errors, and those of the socket to its process
            self._is_lost = True
            if not stop_requested.is_set():
                warn(f"W&B has stopped taking metrics ({first_line(error)}). It gets the rest when the job ends.")


@dataclass(frozen=True)
class RunLog:
    """Where a run's figures go."""

    metrics: StepLog[StepMetrics]
    scores: StepLog[Score]
    tracker: Tracker


def _shown(settings: Settings) -> Values:
    """Leave out secrets, and text for the chat template, which is a part of every prompt."""
    values = masked(values_of(settings))
    values["data"]["template_options"] = without_text(values["data"]["template_options"])
    return values


def _ray_job(settings: Settings) -> Values:
    """Return the job's ids on the user's cluster. The second is what `ray job logs` and `ray job stop` take."""
    is_joined = cluster_address(settings.cluster.address) is not None and ray.is_initialized()
    return {
        "ray_job_id": ray.get_runtime_context().get_job_id() if is_joined else None,
        "ray_submission_id": submission_id(),
    }
