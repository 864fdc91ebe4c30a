"""Decode all prompts with each drafter and without, for the accepted lengths and the outputs."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import repeat
from pathlib import Path

from actors.engines.protocol import Draft
from actors.engines.trials import WARM_UP_TOKENS
from actors.runtime.pool import Pool
from actors.target_worker import TargetWorker
from jobs.config.schema import LOOKUP
from jobs.evaluation.setup import MeasurementSetup
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.reporting.console import Bar
from pipeline.decoding.lookup import replay_lookup
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.decoding.statistics import acceptance, compare
from pipeline.files import replacing
from pipeline.serving.figures import Acceptance, AcceptanceByTurn, BatchedSpeed, Comparison


@dataclass(frozen=True)
class Asked:
    set: str
    turn: int
    request: Request
    is_trained_on: bool


@dataclass(frozen=True)
class Pass:
    generations: list[Generation]
    batch_size: int  # the most that were sent together
    seconds: float  # summed over the engines

    @property
    def speed(self) -> float:
        """Tokens a second on one engine."""
        return sum(len(generation.output_ids) for generation in self.generations) / self.seconds

    @property
    def counts(self) -> list[list[int]]:
        return [generation.accepted_counts for generation in self.generations]

    def then(self, other: "Pass") -> "Pass":
        batch_size = max(self.batch_size, other.batch_size)
        return Pass(self.generations + other.generations, batch_size, self.seconds + other.seconds)


@dataclass(frozen=True)
class Decoded:
    asked: list[Asked]
    ours: Pass
    others: dict[str, Pass]  # by the drafter's name
    plain: Pass | None

    @property
    def batched(self) -> BatchedSpeed:
        ours, plain = self.ours.speed, self.plain.speed if self.plain else None
        return BatchedSpeed(ours, plain, plain and ours / plain, self.ours.batch_size)

    @property
    def identical(self) -> int | None:
        if self.plain is None:
            return None
        pairs = zip(self.ours.generations, self.plain.generations, strict=True)
        return sum(one.output_ids == other.output_ids for one, other in pairs)

    def of_set(self, name: str) -> Acceptance:
        by_turn: dict[int, list[list[int]]] = {}
        for one, counts in zip(self.asked, self.ours.counts, strict=True):
            if one.set == name:
                by_turn.setdefault(one.turn, []).append(counts)
        figures = acceptance([counts for own in by_turn.values() for counts in own])
        if len(by_turn) > 1:
            return AcceptanceByTurn(**asdict(figures), turns=[acceptance(own) for own in by_turn.values()])
        return figures

    def lookup_counts(self, proposals: int) -> list[list[int]]:
        pairs = zip(self.asked, self.ours.generations, strict=True)
        return [replay_lookup(one.request.input_ids, answer.output_ids, proposals) for one, answer in pairs]

    def against(self, name: str, proposals: int) -> Comparison:
        """Lookup gets as many proposals as the drafter has."""
        theirs = self.lookup_counts(proposals) if name == LOOKUP else self.others[name].counts
        return compare(name, self.ours.counts, theirs)

    def write(self, path: Path, reader: PromptReader) -> None:
        with replacing(path) as file, file.open("w", encoding="utf-8") as lines:
            for one, generation in zip(self.asked, self.ours.generations, strict=True):
                request = one.request
                record = {"set": one.set, "where": request.where, "turn": one.turn, "input_ids": request.input_ids}
                record["text"] = reader.chat.text(generation.output_ids)
                record |= {name: value for name, value in asdict(generation).items() if name not in ("began", "ended")}
                lines.write(json.dumps(record) + "\n")


Answerer = Callable[[list[Request], Draft | None, str], Pass]  # the text says how, for the user


def in_pool(setup: MeasurementSetup, pool: Pool[TargetWorker]) -> Answerer:
    options = decode_options(setup.settings.decode)
    usual = replace(options, confidence_threshold=0.0)
    return lambda requests, draft, how: _decode_all(
        pool, requests, options if draft is setup.ours.draft else usual, draft, how
    )


def first_turns(setup: MeasurementSetup) -> list[Asked]:
    is_trained_on = iter(setup.is_trained_on or repeat(False))
    return [Asked(name, 1, request, next(is_trained_on)) for name, own in setup.sets.items() for request in own]


def decode_prompts(setup: MeasurementSetup, answer: Answerer, reader: PromptReader) -> Decoded:
    asked, ours = _decode_every_turn(setup, answer, reader)
    requests = [one.request for one in asked]
    others = {name: answer(requests, one.draft, f"with {name}") for name, one in setup.others.items()}
    plain = answer(requests, None, "without a drafter") if setup.settings.decode.baseline else None
    return Decoded(asked, ours, others, plain)


def _decode_every_turn(setup: MeasurementSetup, answer: Answerer, reader: PromptReader) -> tuple[list[Asked], Pass]:
    waiting = first_turns(setup)
    asked = []
    total = Pass([], batch_size=0, seconds=0.0)
    while waiting:
        done = answer([one.request for one in waiting], setup.ours.draft, "with the drafter")
        asked += waiting
        total = total.then(done)
        pairs = zip(waiting, done.generations, strict=True)
        following = [(one, reader.next_turn(one.request, generation)) for one, generation in pairs]
        waiting = [replace(one, turn=one.turn + 1, request=request) for one, request in following if request]
    return asked, total


def _decode_all(
    pool: Pool[TargetWorker], requests: list[Request], options: DecodeOptions, draft: Draft | None, how: str
) -> Pass:
    brief = replace(options, max_new_tokens=min(WARM_UP_TOKENS, options.max_new_tokens))
    for call in pool.on_each(TargetWorker.generate, requests[:1], brief, draft):
        pool.result(call)
    size = min(2 * options.batch_size, math.ceil(len(requests) / len(pool)))
    chunks = [requests[start : start + size] for start in range(0, len(requests), size)]
    calls = (pool.submit(TargetWorker.generate, chunk, options, draft) for chunk in chunks)
    generations: list[Generation] = []
    seconds = 0.0
    with Bar(len(requests)) as bar:
        for part, took in pool.results(calls):
            generations += part
            seconds += took
            bar.update(len(generations), f"prompts decoded {how}")
    return Pass(generations, min(size, options.batch_size), seconds)
