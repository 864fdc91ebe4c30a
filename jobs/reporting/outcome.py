"""How a job ended, for the console and for a caller of the Python API."""

import json
import os
from pathlib import Path
from typing import Any

from jobs.config.secrets import scrubbed
from jobs.reporting.console import complain

OUTCOME_FILE = "BLOCKDRAFT_OUTCOME_FILE"  # set by blockdraft.py
RUN_AGAIN = "Run the same command again, and it goes on from what it has saved."


def report_success(folder: Path, summary: dict[str, Any]) -> None:
    if OUTCOME_FILE in os.environ:
        _tell_caller({"output_dir": str(folder), "summary": summary})


def report_failure(message: str) -> None:
    if OUTCOME_FILE in os.environ:
        _tell_caller({"error": scrubbed(message)})
    else:
        complain(message)


def report_loss(loss: str) -> None:
    report_failure(f"The Ray cluster is lost: {loss}. {RUN_AGAIN}")


def _tell_caller(outcome: dict[str, Any]) -> None:
    Path(os.environ[OUTCOME_FILE]).write_text(json.dumps(outcome), encoding="utf-8")
