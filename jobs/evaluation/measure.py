"""Measure a drafter by real decoding, for `eval` and for the end of `train`."""

import json
import math
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path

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
from pipeline.serving.figures import Acceptance, AcceptanceByTurn, BatchedSpeed, Measurement, Speed, SpeedUnderLoad
from pipeline.serving.pair import Pair

WARM_UP_TOKENS = 4
FEWEST_TIMED = 4


@dataclass(frozen=True)
class MeasurementSetup:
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


def longest_request(sets: dict[str, list[Request]], decode: DecodeSettings) -> int:
    """Return the most tokens that a prompt can have with its answer."""
    options = decode_options(decode)
    return max((len(one.input_ids) + one.longest_answer(options) for own in sets.values() for one in own), default=1)


def evaluate(setup: MeasurementSetup, pool: Pool[TargetWorker], reader: PromptReader, folder: Path) -> Measurement:
    """Decode with and without the drafter, and write summary.json and generations.jsonl."""
    decode = setup.decode
    options = decode_options(decode)
    asked, ours = _decode_every_turn(setup, pool, reader)
    accepted = acceptance([generation.accepted_counts for generation in ours.generations])
    requests = [one.request for one in asked]
    timed = requests[: decode.timed_prompts]
    single = _single_speed(pool, timed, options, setup.draft)
    tokens = sum(len(one.input_ids) for one in requests) + sum(len(one.output_ids) for one in ours.generations)
    tokens_each = tokens / len(requests)
    most_running = _most_running(pool, tokens_each, setup.draft)
    loaded = _under_load(pool, requests, decode, setup.draft, most_running)
    plain = plain_single = identical = None
    speed = []
    if decode.baseline:
        _warm_up(pool, requests[0], options, None)
        plain = _decode_all(pool, requests, options, None)
        plain_single = _single_speed(pool, timed, options, None)
        if most_running:
            most_running = min(most_running, _most_running(pool, tokens_each, None) or most_running)
        plain_loaded = _under_load(pool, requests, decode, None, most_running)
        if single and plain_single and not decode.concurrency:
            loaded, plain_loaded = {1: single}, {1: plain_single}
        speed = [
            _compare_at(load, loaded[load], own, accepted, setup.drafter_share) for load, own in plain_loaded.items()
        ]
        if options.sampling.greedy:
            pairs = zip(ours.generations, plain.generations, strict=True)
            identical = sum(one.output_ids == other.output_ids for one, other in pairs)

    measured = Measurement(
        **asdict(accepted),
        **asdict(_compare(single, plain_single)),
        prompts_trained_on=setup.prompts_trained_on,
        target=setup.target_path,
        draft=setup.draft.path,
        weights_sha256=setup.weights_sha256,
        engine=setup.engine,
        dtype=pool.placements[0].hardware.dtype,
        temperature=decode.temperature,
        identical_prompts=identical,
        identical_to_plain=None if identical is None else identical == len(requests),
        batched=BatchedSpeed(
            **asdict(_compare(ours.speed, plain.speed if plain else None)),
            batch_size=min(ours.batch_size, most_running or ours.batch_size),
        ),
        speed=speed,
        break_even_concurrency=break_even({one.concurrency: one.speedup for one in speed}),
        sets={name: _set_figures(name, asked, ours.generations) for name in setup.sets},
        most_running=most_running,
        loads_not_run=sorted(set(decode.concurrency or ()) - {one.concurrency for one in speed}),
    )
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "generations.jsonl") as file, file.open("w", encoding="utf-8") as lines:
        for one, generation in zip(asked, ours.generations, strict=True):
            record = {"set": one.set, "where": one.request.where, "turn": one.turn, "input_ids": one.request.input_ids}
            record["text"] = reader.chat.text(generation.output_ids)
            record |= {name: value for name, value in asdict(generation).items() if name not in ("began", "ended")}
            lines.write(json.dumps(record) + "\n")
    write_json(folder / "summary.json", asdict(measured))
    return measured


def _set_figures(name: str, asked: list[_Asked], generations: list[Generation]) -> Acceptance:
    by_turn: dict[int, list[list[int]]] = {}
    for one, generation in zip(asked, generations, strict=True):
        if one.set == name:
            by_turn.setdefault(one.turn, []).append(generation.accepted_counts)
    figures = acceptance([counts for own in by_turn.values() for counts in own])
    if len(by_turn) > 1:
        return AcceptanceByTurn(**asdict(figures), turns=[acceptance(own) for own in by_turn.values()])
    return figures


def _decode_every_turn(
    setup: MeasurementSetup, pool: Pool[TargetWorker], reader: PromptReader
) -> tuple[list[_Asked], _Pass]:
    options = decode_options(setup.decode)
    waiting = [_Asked(name, 1, request) for name, own in setup.sets.items() for request in own]
    _warm_up(pool, waiting[0].request, options, setup.draft)
    asked = []
    total = _Pass([], batch_size=0, seconds=0.0)
    while waiting:
        done = _decode_all(pool, [one.request for one in waiting], options, setup.draft)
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


def _most_running(pool: Pool[TargetWorker], tokens_each: float, draft: Draft | None) -> int | None:
    return pool.result(pool.submit_to(0, TargetWorker.most_running, tokens_each, draft))


def _under_load(
    pool: Pool[TargetWorker], requests: list[Request], decode: DecodeSettings, draft: Draft | None, most: int | None
) -> dict[int, float]:
    """Return one engine's tokens a second at each load that it has room for. Prompts repeat where there are too few."""
    speeds = {}
    for concurrency in sorted({load for load in decode.concurrency or () if most is None or load <= most}):
        options = replace(decode_options(decode), batch_size=concurrency)
        brief = replace(options, max_new_tokens=min(WARM_UP_TOKENS, options.max_new_tokens))
        asked = list(islice(cycle(requests), max(2 * concurrency, FEWEST_TIMED)))
        pool.result(pool.submit_to(0, TargetWorker.generate, asked[-concurrency:], brief, draft))
        generations, _ = pool.result(pool.submit_to(0, TargetWorker.generate, asked, options, draft))
        speeds[concurrency] = tokens_per_second(on_full_batches(generations, concurrency), concurrency)
    return speeds


def _compare(ours: float | None, plain: float | None) -> Speed:
    return Speed(ours, plain, ours / plain if ours and plain else None)


def _compare_at(load: int, ours: float, plain: float, accepted: Acceptance, drafter_share: float) -> SpeedUnderLoad:
    estimates = speedups_by_proposals(accepted.acceptance_by_position, ours / plain, drafter_share)
    best = max(estimates)
    return SpeedUnderLoad(load, ours, plain, ours / plain, estimates.index(best) + 1, best)
