"""Measure a drafter by real decoding, for `eval` and for the end of `train`."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from actors.engine import Draft
from actors.pool import Pool
from jobs.console import Bar, say
from jobs.inputs import decode_options
from jobs.settings import Settings
from pipeline.data.chat import ChatFormat
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.decoding.statistics import acceptance
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.files import replacing, write_json


@dataclass(frozen=True)
class _Pass:
    generations: list[Generation]
    batched_speed: float  # tokens a second on one engine
    single_speed: float | None  # the same, one prompt at a time


def check_decode_settings(settings: Settings, config: DrafterConfig) -> None:
    decode = settings.decode
    require(
        settings.target.engine == "transformers" or not (decode.confidence_threshold or decode.mask_drafter),
        "decode.confidence_threshold and decode.mask_drafter need our own decoder. Set target.engine=transformers.",
    )
    require(
        not decode.confidence_threshold or config.predicts_confidence,
        f"decode.confidence_threshold is set, but this {config.kind} drafter has no confidence head. Leave it at 0.",
    )


def _decode_all(pool: Pool, requests: list[Request], options: DecodeOptions, draft: Draft | None, timed: int) -> _Pass:
    warm_up = replace(options, max_new_tokens=min(4, options.max_new_tokens))
    for call in pool.on_each("generate", requests[:1], warm_up, draft):
        pool.result(call)
    size = min(2 * options.batch_size, math.ceil(len(requests) / len(pool)))
    chunks = ((requests[start : start + size], options, draft) for start in range(0, len(requests), size))
    generations, seconds = list[Generation](), 0.0
    with Bar(len(requests)) as bar:
        for part, took in pool.map("generate", chunks):
            generations, seconds = generations + part, seconds + took
            bar.update(len(generations), f"prompts decoded {'with' if draft else 'without'} the drafter")
    single = None
    if timed:
        single = _speed(*pool.result(pool.submit("generate", requests[:timed], replace(options, batch_size=1), draft)))
    return _Pass(generations, _speed(generations, seconds), single)


def _speed(generations: list[Generation], seconds: float) -> float:
    return sum(len(generation.output_ids) for generation in generations) / seconds


def _speeds(ours: float | None, plain: float | None) -> dict[str, float | None]:
    return {"tokens_per_second": ours, "plain_tokens_per_second": plain, "speedup": ours and plain and ours / plain}


def evaluate(
    settings: Settings, pool: Pool, chat: ChatFormat, draft: Draft, sets: dict[str, list[Request]], folder: Path
) -> dict[str, Any]:
    """Writes summary.json and generations.jsonl, and returns the summary."""
    decode, options = settings.decode, decode_options(settings.decode)
    names, requests = zip(*((name, request) for name, own in sets.items() for request in own), strict=True)
    ours = _decode_all(pool, list(requests), options, draft, decode.timed_prompts)
    plain = _decode_all(pool, list(requests), options, None, decode.timed_prompts) if decode.baseline else None

    counts = [generation.accepted_counts for generation in ours.generations]
    pairs = zip(ours.generations, plain.generations, strict=True) if plain and options.sampling.greedy else None
    identical = pairs and sum(one.output_ids == other.output_ids for one, other in pairs)
    summary = {
        **acceptance(counts),
        "engine": settings.target.engine,
        "temperature": decode.temperature,
        "identical_prompts": identical,
        "identical_to_plain": None if identical is None else identical == len(requests),
        **_speeds(ours.single_speed, plain.single_speed if plain else None),
        "batched": {
            "batch_size": decode.batch_size,
            **_speeds(ours.batched_speed, plain.batched_speed if plain else None),
        },
        "sets": {
            name: acceptance([own for other, own in zip(names, counts, strict=True) if other == name]) for name in sets
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "generations.jsonl") as file, file.open("w", encoding="utf-8") as lines:
        for name, request, generation in zip(names, requests, ours.generations, strict=True):
            row = {
                "set": name,
                "where": request.where,
                "input_ids": request.input_ids,
                "text": chat.text(generation.output_ids),
            }
            lines.write(json.dumps({**row, **asdict(generation)}) + "\n")
    write_json(folder / "summary.json", summary)
    return summary


def show_summary(summary: dict[str, Any]) -> None:
    several = summary["sets"] if len(summary["sets"]) > 1 else {}
    for name, figures in {**{f" on {name}": own for name, own in several.items()}, "": summary}.items():
        interval = figures["accept_length_interval"]
        spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}, " if interval else ""
        prompts = "1 prompt" if figures["prompts"] == 1 else f"{figures['prompts']} prompts"
        say(f"Accepted length{name}: {figures['accept_length']:.2f} ({spread}{prompts})")
    say("Acceptance by position: " + " ".join(f"{share:.0%}" for share in summary["acceptance_by_position"]))
    if summary["identical_prompts"] is not None:
        say(f"Output identical to plain decoding: {summary['identical_prompts']} of {summary['prompts']} prompts")
    for how, speed in (
        ("one prompt at a time", summary),
        (f"in batches of {summary['batched']['batch_size']}", summary["batched"]),
    ):
        if speed["speedup"]:
            say(
                f"Speed {how}: {speed['tokens_per_second']:.0f} tokens/s, {speed['speedup']:.2f} times "
                f"plain decoding ({summary['engine']} engine)"
            )
