"""How `prepare` grows with the data: `python -m benchmarks.prepare_scaling [key=value...]`."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.data.prepared import Prepared
from pipeline.data.sampling.replies import replies_in
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions

OPTIONS = SamplerOptions(seed=0, batch_size=64, anchors=16, proposals=6, max_tokens=2048, max_blocks=512)
PLANNED_STEPS = 100
# One process does all the work. Imports are left out of its time, and the length limit is lifted, since either would
# flatter the larger case.
PREPARE = """
import resource, sys, time
from jobs.inputs import sources
from jobs.launch import cli
from transformers import AutoConfig, AutoTokenizer
sources.SPARE_POSITIONS = -2**30
original = sources.prepare
def timed(*arguments):
    global seconds
    start = time.process_time()
    result = original(*arguments)
    seconds = time.process_time() - start
    return result
sources.prepare = timed
cli.run("prepare", ["data.workers=1", "data.max_length=1000000000", *sys.argv[1:]])
print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@dataclass(frozen=True)
class Case:
    records: int
    turns: int = 1
    words: int = 1  # that pad each reply

    def record(self, number: int) -> dict[str, list[dict[str, str]]]:
        messages = []
        for term in range(number * self.turns, (number + 1) * self.turns):  # no two chats share a turn
            messages.append({"role": "user", "content": f"What is {term} plus 7?"})
            messages.append({"role": "assistant", "content": f"It is {term + 7}." + " Sure" * self.words})
        return {"messages": messages}


CASES = (Case(20_000), Case(200_000), Case(100, turns=50), Case(100, turns=500), Case(1500, words=40_000))


def measure(case: Case, folder: Path, overrides: list[str]) -> str:
    data = folder / "records.jsonl"
    with data.open("w") as file:
        file.writelines(json.dumps(case.record(number)) + "\n" for number in range(case.records))
    places = [f"data.path={data}", f"data.cache_dir={folder / 'cache'}", f"output_dir={folder / 'out'}"]
    printed = subprocess.check_output([sys.executable, "-c", PREPARE, *places, *overrides], text=True)
    seconds, kilobytes = map(float, printed.split()[-2:])

    samples = Prepared(next((folder / "cache").glob("*/")))
    plan = Sampler([Part(samples, replies_in(samples, np.arange(len(samples)), by_reply=True), 1)], OPTIONS)
    start = time.perf_counter()
    for step in range(PLANNED_STEPS):
        plan.feeds(step)
    milliseconds = (time.perf_counter() - start) / PLANNED_STEPS * 1e3
    size = data.stat().st_size / case.records / 1e3
    return (
        f"| {case.records:,} | {case.turns} | {size:.1f} KB | {seconds:.1f} s | {kilobytes / 1024:.0f} MB "
        f"| {milliseconds:.1f} ms |"
    )


if __name__ == "__main__":
    print(
        "| Records | Turns | A record | Tokenising | Peak memory | Planning a step of 64 |\n|---|---|---|---|---|---|"
    )
    for one in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(one, Path(scratch), sys.argv[1:]), flush=True)
