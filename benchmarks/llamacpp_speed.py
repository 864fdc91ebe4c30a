"""Time llama.cpp with and without drafters: `python -m benchmarks.llamacpp_speed [key=value...] -- PLAIN DRAFTED...`.

The settings choose the prompts and the answers' length. PLAIN is the server's flags, as one argument, and each DRAFTED
is flags to add to those. The servers take turns on each prompt, so that a change in the machine's load meets them all.
"""

import multiprocessing
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import xllamacpp
from numpy.typing import NDArray

from jobs.config.schema import Settings
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import open_target
from jobs.launch.running import read_invocation
from pipeline.blocks import Ints
from tests.llamacpp.server import answer, parameters

RESAMPLES = 2000
WARM_UP_TOKENS = 8
EVERY_ANSWER = slice(None)
Answer = dict[str, Any]  # its tokens, and the server's timings


def read_prompts(settings: Settings) -> list[list[int]]:
    reader = PromptReader(settings.data, settings.decode, open_target(settings.target), settings.seed)
    sets = reader.request_sets(reader.prompt_sets(data_sources(settings.data, "held-out.jsonl", outputs_but_answers())))
    return [request.input_ids for requests in sets.values() for request in requests]


@cache
def server_for(flags: str) -> xllamacpp.Server:
    return xllamacpp.Server(parameters(shlex.split(flags), is_exact=False))


def ask(flags: str, prompt: list[int], tokens: int) -> Answer:
    return answer(server_for(flags), prompt, tokens)


def column(answers: Sequence[Answer], name: str) -> NDArray[Any]:
    return np.array([one.get(name, 0) for one in answers])


def rate(answers: Sequence[Answer], chosen: Ints | slice = EVERY_ANSWER) -> Any:
    """Tokens a second, without the first of each answer, which the prompt's pass yields."""
    return 1e3 * (column(answers, "predicted_n") - 1)[chosen].sum(-1) / column(answers, "predicted_ms")[chosen].sum(-1)


def request_time(answers: Sequence[Answer]) -> float:
    return (column(answers, "prompt_ms") + column(answers, "predicted_ms")).sum()


def compared(drafted: Sequence[Answer], plain: Sequence[Answer]) -> str:
    resampled = np.random.default_rng(0).integers(len(plain), size=(RESAMPLES, len(plain)))
    low, high = np.percentile(rate(drafted, resampled) / rate(plain, resampled), [2.5, 97.5])
    accepted = column(drafted, "draft_n_accepted").sum() / column(drafted, "draft_n").sum()
    identical = sum(ours["tokens"] == theirs["tokens"] for ours, theirs in zip(drafted, plain, strict=True))
    return (
        f"{accepted:.0%} of proposals accepted, {rate(drafted):.1f} tokens/s, "
        f"{rate(drafted) / rate(plain):.2f} times plain ({low:.2f} to {high:.2f}), "
        f"{request_time(plain) / request_time(drafted):.2f} with the prompt, {identical} of {len(plain)} identical"
    )


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    settings = read_invocation("comparison", arguments[:split]).settings
    prompts = read_prompts(settings)
    shared, *added = arguments[split + 1 :]
    # A process for each, as when they are served.
    spawn = multiprocessing.get_context("spawn")
    servers = [(ProcessPoolExecutor(1, spawn), f"{shared} {flags}") for flags in ("", *added)]

    def take_turns(prompt: list[int], tokens: int) -> list[Answer]:
        return [process.submit(ask, flags, prompt, tokens).result() for process, flags in servers]

    take_turns(prompts[0], WARM_UP_TOKENS)
    plain, *others = zip(*(take_turns(prompt, settings.decode.max_new_tokens) for prompt in prompts), strict=True)
    print(f"Plain: {rate(plain):.1f} tokens/s")
    for flags, drafted in zip(added, others, strict=True):
        print(f"{flags}: {compared(drafted, plain)}")


if __name__ == "__main__":
    main(sys.argv[1:])
