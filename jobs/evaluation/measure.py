"""Measure a drafter by real decoding, for `eval` and for the end of `train`."""

import json
import math
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from actors.engines.protocol import Draft
from actors.engines.registry import ENGINES
from actors.runtime.pool import Pool
from actors.target_worker import TargetWorker
from jobs.config.schema import DecodeSettings
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.reporting.console import Bar
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.decoding.speed import break_even, on_full_batches, speedups_by_proposals, tokens_per_second
from pipeline.decoding.statistics import acceptance
from pipeline.errors import require
from pipeline.files import replacing, write_json
from pipeline.serving.pair import Pair

WARM_UP_TOKENS = 4
FEWEST_TIMED = 4


@dataclass(frozen=True)
class Measurement:
    """What is measured, and how."""

    target_path: str
    draft: Draft
    sets: dict[str, list[Request]]
    engine: str
    decode: DecodeSettings
    drafter_share: float  # the drafter's layers over the target's
    prompts_trained_on: int | None = None  # None where the training data is not at hand
    weights_sha256: str | None = None  # of a run's own export


@dataclass(frozen=True)
class _Asked:
    set: str
    turn: int
    request: Request


@dataclass(frozen=True)
class _Pass:
    generations: list[Generation]
    batch_size: int  # the most that ran together
    seconds: float  # summed over the engines

    @property
    def speed(self) -> float:
        """Tokens a second on one engine."""
        return sum(len(generation.output_ids) for generation in self.generations) / self.seconds

    def then(self, other: "_Pass") -> "_Pass":
        batch_size = max(self.batch_size, other.batch_size)
        return _Pass(self.generations + other.generations, batch_size, self.seconds + other.seconds)


def check_decode_settings(decode: DecodeSettings, engine: str, pair: Pair) -> None:
    config = pair.config
    reason = ENGINES[engine].refusal(pair)
    require(not reason, f"{engine} cannot measure this drafter. {reason} Set target.engine=transformers.")
    is_server = ENGINES[engine].is_server
    require(
        not is_server or not (decode.confidence_threshold or decode.mask_drafter),
        "decode.confidence_threshold and decode.mask_drafter need our own decoder. Set target.engine=transformers.",
    )
    require(
        not decode.confidence_threshold or config.predicts_confidence,
        f"decode.confidence_threshold is set, but this {config.kind} drafter has no confidence head. Leave it at 0.",
    )


def evaluate(measurement: Measurement, pool: Pool[TargetWorker], reader: PromptReader, folder: Path) -> dict[str, Any]:
    """Write summary.json and generations.jsonl, and return the summary."""
    decode = measurement.decode
    options = decode_options(decode)
    asked, ours = _decode_every_turn(measurement, pool, reader)
    requests = [one.request for one in asked]
    timed = requests[: decode.timed_prompts]
    single_speed = _single_speed(pool, timed, options, measurement.draft)
    loaded = _under_load(pool, requests, decode, measurement.draft)
    plain = plain_single_speed = None
    speed = []
    if decode.baseline:
        _warm_up(pool, requests[0], options, None)
        plain = _decode_all(pool, requests, options, None)
        plain_single_speed = _single_speed(pool, timed, options, None)
        plain_loaded = _under_load(pool, requests, decode, None)
        speed = [{"concurrency": load, **_speeds(loaded[load], plain_loaded[load])} for load in loaded]
        if timed and not decode.concurrency:
            speed = [{"concurrency": 1, **_speeds(single_speed, plain_single_speed)}]

    identical = None
    if plain is not None and options.sampling.greedy:
        pairs = zip(ours.generations, plain.generations, strict=True)
        identical = sum(one.output_ids == other.output_ids for one, other in pairs)
    accepted = acceptance([generation.accepted_counts for generation in ours.generations])
    summary = {
        **accepted,
        "prompts_trained_on": measurement.prompts_trained_on,
        "target": measurement.target_path,
        "draft": measurement.draft.path,
        "weights_sha256": measurement.weights_sha256,
        "engine": measurement.engine,
        "dtype": pool.placements[0].hardware.dtype,
        "temperature": decode.temperature,
        "identical_prompts": identical,
        "identical_to_plain": None if identical is None else identical == len(requests),
        **_speeds(single_speed, plain_single_speed),
        "batched": {
            "batch_size": ours.batch_size,
            **_speeds(ours.speed, plain.speed if plain else None),
        },
        "speed": [{**one, **_best_proposals(accepted, one["speedup"], measurement.drafter_share)} for one in speed],
        "break_even_concurrency": break_even({one["concurrency"]: one["speedup"] for one in speed}),
        "sets": {name: _set_figures(name, asked, ours.generations) for name in measurement.sets},
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "generations.jsonl") as file, file.open("w", encoding="utf-8") as lines:
        for one, generation in zip(asked, ours.generations, strict=True):
            record = {
                "set": one.set,
                "where": one.request.where,
                "turn": one.turn,
                "input_ids": one.request.input_ids,
                "text": reader.chat.text(generation.output_ids),
            }
            record |= {name: value for name, value in asdict(generation).items() if name not in ("started", "ended")}
            lines.write(json.dumps(record) + "\n")
    write_json(folder / "summary.json", summary)
    return summary


def _set_figures(name: str, asked: list[_Asked], generations: list[Generation]) -> dict[str, Any]:
    by_turn: dict[int, list[list[int]]] = {}
    for one, generation in zip(asked, generations, strict=True):
        if one.set == name:
            by_turn.setdefault(one.turn, []).append(generation.accepted_counts)
    figures = acceptance([counts for own in by_turn.values() for counts in own])
    if len(by_turn) > 1:
        figures["turns"] = [acceptance(own) for own in by_turn.values()]
    return figures


def _decode_every_turn(
    measurement: Measurement, pool: Pool[TargetWorker], reader: PromptReader
) -> tuple[list[_Asked], _Pass]:
    options = decode_options(measurement.decode)
    waiting = [_Asked(name, 1, request) for name, own in measurement.sets.items() for request in own]
    _warm_up(pool, waiting[0].request, options, measurement.draft)
    asked = []
    total = _Pass([], batch_size=0, seconds=0.0)
    while waiting:
        done = _decode_all(pool, [one.request for one in waiting], options, measurement.draft)
        asked += waiting
        total = total.then(done)
        pairs = zip(waiting, done.generations, strict=True)
        following = [(one, reader.next_turn(one.request, generation)) for one, generation in pairs]
        waiting = [_Asked(one.set, one.turn + 1, request) for one, request in following if request is not None]
    return asked, total


def _warm_up(pool: Pool[TargetWorker], request: Request, options: DecodeOptions, draft: Draft | None) -> None:
    brief = replace(options, max_new_tokens=min(WARM_UP_TOKENS, options.max_new_tokens))
    for call in pool.on_each(TargetWorker.generate, [request], brief, draft):
        pool.result(call)


def _decode_all(
    pool: Pool[TargetWorker], requests: list[Request], options: DecodeOptions, draft: Draft | None
) -> _Pass:
    size = min(2 * options.batch_size, math.ceil(len(requests) / len(pool)))
    chunks = [requests[start : start + size] for start in range(0, len(requests), size)]
    calls = (pool.submit(TargetWorker.generate, chunk, options, draft) for chunk in chunks)
    generations: list[Generation] = []
    seconds = 0.0
    with Bar(len(requests)) as bar:
        for part, took in pool.results(calls):
            generations += part
            seconds += took
            bar.update(len(generations), f"prompts decoded {'with' if draft else 'without'} the drafter")
    return _Pass(generations, min(size, options.batch_size), seconds)


def _single_speed(
    pool: Pool[TargetWorker], requests: list[Request], options: DecodeOptions, draft: Draft | None
) -> float | None:
    if not requests:
        return None
    call = pool.submit(TargetWorker.generate, requests, replace(options, batch_size=1), draft)
    generations, seconds = pool.result(call)
    return _Pass(generations, 1, seconds).speed


def _under_load(
    pool: Pool[TargetWorker], requests: list[Request], decode: DecodeSettings, draft: Draft | None
) -> dict[int, float]:
    """Return one engine's tokens a second at each concurrency. Prompts repeat where there are too few."""
    speeds = {}
    for concurrency in sorted(set(decode.concurrency or ())):
        options = replace(decode_options(decode), batch_size=concurrency)
        brief = replace(options, max_new_tokens=min(WARM_UP_TOKENS, options.max_new_tokens))
        asked = list(islice(cycle(requests), max(2 * concurrency, FEWEST_TIMED)))
        pool.result(pool.submit_to(0, TargetWorker.generate, asked[-concurrency:], brief, draft))
        generations, _ = pool.result(pool.submit_to(0, TargetWorker.generate, asked, options, draft))
        speeds[concurrency] = tokens_per_second(on_full_batches(generations, concurrency), concurrency)
    return speeds


def _best_proposals(accepted: dict[str, Any], speedup: float, drafter_share: float) -> dict[str, float]:
    estimates = speedups_by_proposals(accepted["acceptance_by_position"], speedup, drafter_share)
    best = max(estimates)
    return {"best_proposals": estimates.index(best) + 1, "speedup_with_best": best}


def _speeds(ours: float | None, plain: float | None) -> dict[str, Any]:
    speedup = ours / plain if ours and plain else None
    return {"tokens_per_second": ours, "plain_tokens_per_second": plain, "speedup": speedup}
