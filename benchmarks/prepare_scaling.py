"""How `prepare` and planning grow with the data: `python benchmarks/prepare_scaling.py [key=value...]`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pipeline.data.plan import Part, Plan, PlanOptions
from pipeline.data.prepared import Prepared

SIZES = (50_000, 500_000)
PREPARE = """
import resource, sys
from jobs import cli
cli.run("prepare", sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def measure(rows: int, folder: Path, overrides: list[str]) -> str:
    with (folder / "rows.jsonl").open("w") as file:
        for n in range(rows):
            file.write(json.dumps({"question": f"What is {n} plus 7?", "answer": f"It is {n + 7}."}) + "\n")
    places = [
        f"data.path={folder / 'rows.jsonl'}",
        f"data.cache_dir={folder / 'cache'}",
        f"output_dir={folder / 'out'}",
    ]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", PREPARE, *places, *overrides], text=True)
    seconds, megabytes = time.perf_counter() - start, int(printed.split()[-1]) / 1024

    samples = Prepared(next((folder / "cache").glob("*/")))
    plan = Plan([Part(samples, np.arange(len(samples)), 1)], PlanOptions(0, 64, 16, 6, 2048, 512))
    start, steps = time.perf_counter(), 300
    for step in range(steps):
        plan.rows(step)
    return f"| {rows:,} | {seconds:.0f} s | {megabytes:.0f} MB | {(time.perf_counter() - start) / steps * 1e3:.1f} ms |"


if __name__ == "__main__":
    print("| Rows | `prepare` | Driver's peak memory | Planning a step of 64 |\n|---|---|---|---|")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(size, Path(scratch), sys.argv[1:]), flush=True)
