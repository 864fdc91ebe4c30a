"""report.html: one file with no scripts and nothing to fetch. Every value in it is escaped."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import blockdraft
from actors.engines.registry import SERVERS, refusals, sizing
from jobs.config.schema import Settings
from jobs.config.secrets import masked, scrubbed
from jobs.config.values import Values, flatten, values_of
from jobs.reporting import evidence
from jobs.reporting.advice import difference_advice, training_advice
from jobs.reporting.console import counted
from jobs.reporting.metrics import RunSummary, StepMetrics
from jobs.reporting.serving import LoggedRequests, chosen_offer, drafter_offers, refused_options
from pipeline.decoding.statistics import Score
from pipeline.files import replacing
from pipeline.serving.figures import Measurement
from pipeline.serving.pair import Pair
from pipeline.training.checkpoint import RunState

WIDTH = 400  # of a chart's plotting area
HEIGHT = 150
POINTS = 120
SAMPLES = 4
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, Points]  # by name, in the plotting area
    ticks: list[tuple[float, str]]


def _averaged(log: Sequence[StepMetrics | Score], key: str, only_stage: str | None = None) -> Points:
    """Return at most about POINTS means of (step, value), none of them across a change of stage."""
    size = math.ceil(len(log) / POINTS)
    groups: dict[tuple[int, str | None], Points] = {}
    for index, entry in enumerate(log):
        stage = entry.stage if isinstance(entry, StepMetrics) else None
        if getattr(entry, key) is not None and only_stage in (None, stage):
            groups.setdefault((index // size, stage), []).append((entry.step, getattr(entry, key)))
    return [tuple(np.mean(points, 0).tolist()) for points in groups.values()]


def _chart(title: str, lines: dict[str, Points], steps: int) -> Chart | None:
    values = [value for points in lines.values() for _, value in points]
    if not values:
        return None
    low = min(values)
    span = max(values) - low or abs(low) or 1

    def placed(step: float, value: float) -> tuple[float, float]:
        return round(WIDTH * step / steps, 1), round(HEIGHT * (1 - (value - low) / span), 1)

    ticks = []
    for share in (0, 0.5, 1):
        value = low + share * span
        ticks.append((HEIGHT * (1 - share), f"{value:,.0f}" if value >= 100 else f"{value:.3g}"))
    return Chart(title, {name: [placed(*point) for point in points] for name, points in lines.items()}, ticks)


def token_roles(generation: dict[str, Any]) -> list[str]:
    """Label each token: an `accepted` proposal, the target's token that `corrected` one, or the `target`'s own."""
    roles = ["target"]
    for one in generation["rounds"]:
        roles += ["accepted"] * one["accepted"]
        roles.append("corrected" if one["accepted"] < len(one["proposed"]) else "target")
    return (roles + ["target"] * len(generation["output_ids"]))[: len(generation["output_ids"])]


def _sample(generation: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    # A character may span tokens, so each piece is what a token adds to the text before it.
    ids = generation["output_ids"][:400]
    shown = ""
    pieces = []
    for index, role in enumerate(token_roles(generation)[: len(ids)]):
        text = tokenizer.decode(ids[: index + 1]).rstrip("\ufffd")
        pieces.append((role, text[len(shown) :]))
        shown = max(shown, text, key=len)
    prompt = tokenizer.decode(generation["input_ids"], skip_special_tokens=True)[-600:]
    return {"prompt": prompt, "pieces": pieces, "has_rounds": bool(generation["rounds"])}


def read_samples(generations: Path, tokenizer: Any) -> list[dict[str, Any]]:
    with generations.open(encoding="utf-8") as lines:
        return [_sample(json.loads(line), tokenizer) for line in islice(lines, SAMPLES)]


def write_report(
    folder: Path,
    state: RunState,
    pair: Pair,
    *,
    settings: Values,
    metrics: list[StepMetrics],
    scores: list[Score],
    scored_on: str,
    spent: RunSummary,
    hardware: str,
    measured: Measurement | None,
    samples: list[dict[str, Any]],
) -> Path:
    """Write the report of a finished run. `settings` is the masked view."""
    steps = state.step
    expected = "Expected accepted length on training blocks, at temperature 1"
    lengths = {f"expected, {kind}": _averaged(scores, f"expected_{kind}") for kind in ("greedy", "sampled")}
    if (decoded := _averaged(scores, "accept_length")) not in lengths.values():  # as with an evaluator
        lengths["decoded"] = decoded
    stages = dict.fromkeys(one.stage for one in metrics)  # their losses are different quantities
    charts = [
        _chart(f"Accepted length on {scored_on}", lengths, steps),
        _chart("Loss", {stage: _averaged(metrics, "loss", stage) for stage in stages}, steps),
        _chart(expected, {"": _averaged(metrics, "expected_accept_length")}, steps),
        _chart("Learning rate", {"": _averaged(metrics, "learning_rate")}, steps),
        _chart("Tokens a second", {"": _averaged(metrics, "tokens_per_second")}, steps),
    ]
    switches = [(WIDTH * one.step / steps, after.stage) for one, after in pairwise(metrics) if one.stage != after.stage]
    epochs = steps * settings["train"]["batch_size"] / spent.train_samples
    run = {
        "spent": spent,
        "trained": f"Trained on {hardware}. This report is of {date.today()}, by blockdraft {blockdraft.__version__}.",
        "whole_time": duration(spent.whole_time.seconds),
        "steps_time": duration(spent.seconds),
        "logged_steps": len(metrics),
        "advice": training_advice(scores, epochs, is_unseen=not spent.prompts_trained_on),
        "charts": [chart for chart in charts if chart],
        "switches": switches,
        "offers": drafter_offers(measured, pair, str(folder / "draft")),
        "planned_engine": SERVERS[settings["plan"]["serve_with"]].title,
    }
    settings = {**settings, "drafter": {"kind": state.drafter_kind, **state.drafter}}
    return _write(folder, state.target_path, pair, spent, measured, samples, settings, spent.logged_requests, run)


def write_eval_report(folder: Path, measured: Measurement, pair: Pair, tokenizer: Any, settings: Settings) -> Path:
    samples = read_samples(folder / "generations.jsonl", tokenizer) if settings.report.prompts else []
    shown = masked(values_of(settings))
    return _write(folder, measured.target, pair, measured, measured, samples, shown, LoggedRequests(), run=None)


def duration(seconds: float) -> str:
    if seconds < 90:
        return counted(round(seconds), "second")
    return f"{seconds / 60:.1f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def _write(
    folder: Path,
    target: str,
    pair: Pair,
    verdict: RunSummary | Measurement,
    measured: Measurement | None,
    samples: list[dict[str, Any]],
    settings: Values,
    logged: LoggedRequests,
    run: dict[str, Any] | None,
) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: scrubbed(value) if type(value) is str else value,
    )
    page = templates.get_template("report.html.jinja").render(
        kind=pair.config.kind,
        target=target,
        verdict=verdict,
        measured=measured,
        evidence=evidence,
        chosen=chosen_offer(measured, pair),
        past_training=evidence.past_training(measured, pair.origin),
        refused_options=refused_options(pair, logged),
        difference_advice=difference_advice(measured) if measured else None,
        run=run,
        width=WIDTH,
        height=HEIGHT,
        sizing=sizing(pair),
        refusals=refusals(pair),
        samples=samples,
        settings=[(key, json.dumps(value, ensure_ascii=False)) for key, value in flatten(settings)],
    )
    with replacing(folder / "report.html") as file:
        file.write_text(page, encoding="utf-8")
    return folder / "report.html"
