"""Measure a drafter by real decoding, for `eval` and for the end of `train`."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from actors.engines.protocol import Draft
from actors.engines.registry import ENGINES
from actors.runtime.pool import Pool
from actors.target_worker import TargetWorker
from jobs.config.schema import DecodeSettings
from jobs.inputs.prompts import decode_options
from jobs.reporting.console import Bar
from pipeline.data.chat.template import ChatFormat
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.decoding.statistics import acceptance
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.files import replacing, write_json

WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Measurement:
    """What is measured, and how."""

    target_path: str
    draft: Draft
    sets: dict[str, list[Request]]
    engine: str
    decode: DecodeSettings
    prompts_trained_on: int | None = None  # None where the training data is not at hand


@dataclass(frozen=True)
class _Pass:
    generations: list[Generation]
    batch_size: int  # the most that ran together
    batched_speed: float  # tokens a second on one engine
    single_speed: float | None  # the same, one prompt at a time


def check_decode_settings(decode: DecodeSettings, engine: str, config: DrafterConfig) -> None:
    is_server = ENGINES[engine].is_server
    require(
        not is_server or not (decode.confidence_threshold or decode.mask_drafter),
        "decode.confidence_threshold and decode.mask_drafter need our own decoder. Set target.engine=transformers.",
    )
    require(
        not decode.confidence_threshold or config.predicts_confidence,
        f"decode.confidence_threshold is set, but this {config.kind} drafter has no confidence head. Leave it at 0.",
    )


def evaluate(measurement: Measurement, pool: Pool[TargetWorker], chat: ChatFormat, folder: Path) -> dict[str, Any]:
    """Write summary.json and generations.jsonl, and return the summary."""
    decode = measurement.decode
    options = decode_options(decode)
    names = [name for name, own in measurement.sets.items() for _ in own]
    requests = [request for own in measurement.sets.values() for request in own]
    ours = _decode_all(pool, requests, options, measurement.draft, decode.timed_prompts)
    plain = _decode_all(pool, requests, options, None, decode.timed_prompts) if decode.baseline else None

    identical = None
    if plain is not None and options.sampling.greedy:
        pairs = zip(ours.generations, plain.generations, strict=True)
        identical = sum(one.output_ids == other.output_ids for one, other in pairs)
    counts_by_set: dict[str, list[list[int]]] = {name: [] for name in measurement.sets}
    for name, generation in zip(names, ours.generations, strict=True):
        counts_by_set[name].append(generation.accepted_counts)
    summary = {
        **acceptance([generation.accepted_counts for generation in ours.generations]),
        "prompts_trained_on": measurement.prompts_trained_on,
        "target": measurement.target_path,
        "draft": measurement.draft.path,
        "engine": measurement.engine,
        "temperature": decode.temperature,
        "identical_prompts": identical,
        "identical_to_plain": None if identical is None else identical == len(requests),
        **_speeds(ours.single_speed, plain.single_speed if plain else None),
        "batched": {
            "batch_size": ours.batch_size,
            **_speeds(ours.batched_speed, plain.batched_speed if plain else None),
        },
        "sets": {name: acceptance(counts) for name, counts in counts_by_set.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "generations.jsonl") as file, file.open("w", encoding="utf-8") as lines:
        for name, request, generation in zip(names, requests, ours.generations, strict=True):
            text = chat.text(generation.output_ids)
            record = {"set": name, "where": request.where, "input_ids": request.input_ids, "text": text}
            lines.write(json.dumps({**record, **asdict(generation)}) + "\n")
    write_json(folder / "summary.json", summary)
    return summary


def _decode_all(
    pool: Pool[TargetWorker], requests: list[Request], options: DecodeOptions, draft: Draft | None, timed: int
) -> _Pass:
    warm_up = replace(options, max_new_tokens=min(WARM_UP_TOKENS, options.max_new_tokens))
    for call in pool.on_each(TargetWorker.generate, requests[:1], warm_up, draft):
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
            bar.update(len(generations), f"prompts decoded {'with' if draft else 'without'} the drafter")

    single_speed = None
    if timed:
        call = pool.submit(TargetWorker.generate, requests[:timed], replace(options, batch_size=1), draft)
        single_speed = _speed(*pool.result(call))
    return _Pass(generations, min(size, options.batch_size), _speed(generations, seconds), single_speed)


def _speed(generations: list[Generation], seconds: float) -> float:
    return sum(len(generation.output_ids) for generation in generations) / seconds


def _speeds(ours: float | None, plain: float | None) -> dict[str, float | None]:
    speedup = ours / plain if ours and plain else None
    return {"tokens_per_second": ours, "plain_tokens_per_second": plain, "speedup": speedup}
