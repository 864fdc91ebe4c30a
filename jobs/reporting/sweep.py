"""The table that a sweep ends with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs.reporting.console import say, show_table
from jobs.reporting.evidence import Cell, span


@dataclass(frozen=True)
class Finished:
    folder: Path
    varied: dict[str, str]
    summary: dict[str, Any] | None  # None if the job failed


def show_sweep(jobs: list[Finished]) -> None:
    figures = [_figures(job.summary) for job in jobs]
    keys = list(jobs[0].varied)
    names = list(dict.fromkeys(name for own in figures for name in own))
    rows = [
        [job.folder.name, *(job.varied.get(key, "") for key in keys), *(own.get(name, "") for name in names)]
        for job, own in zip(jobs, figures, strict=True)
    ]
    say(f"\nThe sweep's runs, in {jobs[0].folder.parent}:")
    show_table(["Run", *keys, *names], rows)


def _figures(summary: dict[str, Any] | None) -> dict[str, str]:
    if summary is None:
        return {"Outcome": "failed"}
    figures = {"Outcome": "done"}
    if "deploy" in summary:
        figures["Deploy"] = summary["deploy"]
    if summary.get("accept_length"):
        figures["Accepted length"] = f"{summary['accept_length']:.2f}"
        figures["95% interval"] = span(summary["accept_length_interval"])
    for one in summary.get("speed", ()):
        figures[f"Speed-up at {one['concurrency']}"] = str(Cell(f"{one['speedup']:.2f}", span(one["speedup_interval"])))
    if "seconds" in summary:
        figures["Training minutes"] = f"{summary['seconds'] / 60:.1f}"
    if "fits" in summary:
        figures["Estimated hours"] = f"{summary['hours']['total']:.1f}" if summary["fits"] else "does not fit"
    return figures
