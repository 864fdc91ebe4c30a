"""How `prepare` and planning grow with the data: `python -m jobs.benchmarks.prepare_scaling [key=value...]`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pipeline.data.prepared import Prepared
from pipeline.data.sampling.plan import Part, Plan, PlanOptions

SIZES = (50_000, 500_000)
OPTIONS = PlanOptions(seed=0, batch_size=64, anchors=16, proposals=6, max_tokens=2048, max_blocks=512)
PREPARE = """
import resource, sys
from jobs.launch import cli
cli.run("prepare", sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def measure(records: int, folder: Path, overrides: list[str]) -> str:
    with (folder / "records.jsonl").open("w") as file:
        for n in range(records):
            file.write(json.dumps({"question": f"What is {n} plus 7?", "answer": f"It is {n + 7}."}) + "\n")
    places = [
        f"data.path={folder / 'records.jsonl'}",
        f"data.cache_dir={folder / 'cache'}",
        f"output_dir={folder / 'out'}",
    ]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", PREPARE, *places, *overrides], text=True)
    seconds = time.perf_counter() - start
    megabytes = int(printed.split()[-1]) / 1024

    samples = Prepared(next((folder / "cache").glob("*/")))
    plan = Plan([Part(samples, np.arange(len(samples)), 1)], OPTIONS)
    start = time.perf_counter()
    steps = 300
    for step in range(steps):
        plan.micro_batches(step)
    return (
        f"| {records:,} | {seconds:.0f} s | {megabytes:.0f} MB | {(time.perf_counter() - start) / steps * 1e3:.1f} ms |"
    )


if __name__ == "__main__":
    print("| Records | `prepare` | Driver's peak memory | Planning a step of 64 |\n|---|---|---|---|")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(size, Path(scratch), sys.argv[1:]), flush=True)
