"""Run one part of the rehearsal in processes of its own, so that no crash, CUDA fault or hang reaches the next."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.gpu.report import RUNNING, WAITING

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-p", "tests.gpu.recording", "-p", "no:cacheprovider", "-m", "gpu"]
OUTSIDE = "outside any check"


def run_part(tests, report, limit):
    """A failure ends its process, whose CUDA context may be spoilt. A new one goes on with the checks that are left."""
    start = time.monotonic()
    command = [*PYTEST, "-xvs", "--tb=short", f"--report={report.file}", f"--part={report.part}", str(tests)]
    while True:
        failed_before = report.named("failed")
        status = _run(command, report.log, start + limit - time.monotonic())
        running = report.named(RUNNING)
        is_explained = status == 0 or (status is not None and report.named("failed") != failed_before)
        if running or not is_explained:
            check = running[0] if running else OUTSIDE
            if status is None:
                report.note(check, "timed out", why=f"The part had {limit:g} s. See {report.log.name}.")
            else:
                report.note(check, "crashed", why=f"The process ended with status {status}. See {report.log.name}.")
        if not status or not report.named(WAITING) or not (running or is_explained):
            break
    with report.changing() as entry:
        entry["seconds"] = round(time.monotonic() - start, 1)


def _run(command, log, seconds):
    """Return the exit status, or None if the time ran out."""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGUSR1)  # which has it write its stacks to the log
        time.sleep(0.5)
        return None
    finally:
        if process.poll() is None:
            _kill_with_descendants(process)


def _kill_with_descendants(process):
    for one in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            one.kill()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the GPU's driver cannot be killed
        process.wait(10)
