"""The pytest plugin of a part's process. It writes each check to the report when it begins, and when it ends."""

import faulthandler
import signal
from pathlib import Path

from tests.gpu.report import FINE, RUNNING, WAITING, Report


def pytest_addoption(parser):
    parser.addoption("--report", type=Path)
    parser.addoption("--part")


def pytest_configure(config):
    faulthandler.register(signal.SIGUSR1)
    config.pluginmanager.register(Recorder(Report(config.getoption("report"), config.getoption("part"))))


def _name(node_id):
    return node_id.rpartition("::")[2].removeprefix("test_")


def _why(result):
    if result.skipped:
        return result.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(result.longrepr, "reprcrash", None)
    return crash.message[:2000] if crash else result.longreprtext[-2000:]


class Recorder:
    def __init__(self, report):
        self._report = report
        self._phases = []

    def pytest_collectreport(self, report):
        if report.outcome != "passed":
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._report.note("imports", report.outcome, why=errors[-1] if errors else _why(report))

    def pytest_collection_modifyitems(self, items):
        with self._report.changing() as entry:
            checks = [entry["checks"].setdefault(_name(item.nodeid), {"outcome": WAITING}) for item in items]
        items[:] = [item for item, check in zip(items, checks, strict=True) if check["outcome"] == WAITING]

    def pytest_runtest_logstart(self, nodeid):
        self._phases = []
        self._report.note(_name(nodeid), RUNNING)

    def pytest_runtest_logreport(self, report):
        self._phases.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        phases = self._phases
        worst = min(phases, key=lambda phase: (phase.outcome in FINE, phase.passed))
        self._report.note(
            _name(nodeid),
            worst.outcome,
            **({} if worst.passed else {"why": _why(worst)}),
            seconds=round(sum(phase.duration for phase in phases), 1),
            figures=dict(phases[-1].user_properties),
        )
