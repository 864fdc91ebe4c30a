"""`regenerate`'s window beside giving the engine every prompt at once, and beside batches that wait for their last.

python -m benchmarks.regenerate_rate target.engine=sglang [key=value...]

The data must be prompts of one turn.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from actors.answering import answer_all
from actors.target_worker import TargetWorker
from jobs.cluster.places import gpus_at_hand, reserve_places
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import open_target
from jobs.launch.running import read_invocation
from jobs.resolving.layout import resolve_layout
from pipeline.data.chat.answering import Question, without_replies
from pipeline.decoding.requests import Request

REPEATS = 2


def main(overrides: list[str], folder: Path) -> None:
    settings = read_invocation("comparison", overrides).settings
    target = open_target(settings.target)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    (source,) = data_sources(settings.data, "prompts.jsonl", outputs_but_answers())
    examples = (without_replies(reader.example_in(record)) for record in source.records(settings.data.columns))
    prompts = [reader.prompt(example, source.name) for example in examples]
    requests = [Request(prompt.input_ids, grammar=prompt.grammar) for prompt in prompts]
    questions = [Question(str(number), prompt.example, prompt.grammar) for number, prompt in enumerate(prompts)]
    options = decode_options(settings.decode)
    size = options.batch_size
    with (
        gpus_at_hand(settings) as gpus,
        reserve_places(resolve_layout(settings, gpus), settings, folder) as places,
        places.target_pool(target, size) as pool,
    ):

        def generate(some: list[Request]) -> list[int]:
            call = pool.submit(TargetWorker.generate, some, replace(options, batch_size=len(some)), None)
            return [len(generation.output_ids) for generation in pool.result(call)[0]]

        def regenerate() -> list[int]:
            finished = answer_all(pool, iter(questions), len(questions), options, 0, reader.longest)
            return [len(record["messages"][-1]["token_ids"]) for records in finished for record in records.values()]

        def in_batches() -> list[int]:
            return [length for start in range(0, len(requests), size) for length in generate(requests[start:][:size])]

        ways = {"All prompts at once": lambda: generate(requests), "`regenerate`": regenerate, "In batches": in_batches}
        lengths = generate(requests)  # which warms the engine up
        print(f"{len(lengths)} answers. Their lengths' quartiles: {np.percentile(lengths, [0, 25, 50, 75, 100])}")
        seconds = dict.fromkeys(ways, 0.0)
        tokens = dict.fromkeys(ways, 0)  # sampled answers differ from run to run
        for name, way in list(ways.items()) * REPEATS:
            start = time.perf_counter()
            tokens[name] += sum(way())
            seconds[name] += time.perf_counter() - start
    rates = {name: tokens[name] / seconds[name] for name in ways}
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / rates['All prompts at once']:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
