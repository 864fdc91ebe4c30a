"""The rehearsal's report: one JSON file, which holds the latest run of each part."""

import json
import textwrap
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pipeline.files import write_json

FINE = ("passed", "skipped")
WAITING = "not run"
RUNNING = "running"
MOST_LINES = 8  # of a part on the console, for each outcome


@dataclass(frozen=True)
class Report:
    """One part's entry. The runner and the part's process write it in turns, so every change goes through the file."""

    file: Path
    part: str

    @property
    def log(self):
        return self.file.with_name(f"{self.file.stem}-{self.part}.log")

    def begin(self, machine):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        entry = {"machine": machine, "started": datetime.now(UTC).isoformat(timespec="seconds"), "checks": {}}
        write_json(self.file, {**self._parts(), self.part: entry})

    def entry(self):
        return self._parts()[self.part]

    def checks(self):
        return self.entry()["checks"]

    def named(self, *outcomes):
        return [name for name, check in self.checks().items() if check["outcome"] in outcomes]

    @contextmanager
    def changing(self):
        parts = self._parts()
        yield parts[self.part]
        write_json(self.file, parts)

    def note(self, check, outcome, **more):
        with self.changing() as entry:
            entry["checks"][check] = {"outcome": outcome, **more}

    def _parts(self):
        return json.loads(self.file.read_text(encoding="utf-8")) if self.file.exists() else {}


def summary(report):
    """Return a line for the part, and under it what went wrong, why checks were skipped, and their headlines."""
    entry = report.entry()
    counts = Counter(check["outcome"] for check in entry["checks"].values())
    lines = [f"{report.part:<10}{entry['seconds']:>5.0f} s  " + ", ".join(f"{n} {how}" for how, n in counts.items())]
    shown = Counter()
    for name, check in entry["checks"].items():
        outcome = check["outcome"]
        said = f"{outcome}: {check['why']}" if "why" in check else check.get("figures", {}).get("headline")
        if said and shown[outcome] < MOST_LINES:
            shown[outcome] += 1
            lines.append(f"    {name}: {textwrap.shorten(said, 200)}")
    return "\n".join(lines)
