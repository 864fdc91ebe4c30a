"""report.html: one file with no scripts and nothing to fetch. Every value in it is escaped."""

import json
import math
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jobs.config.values import Values, flatten
from jobs.reporting.advice import difference_advice, load_advice, training_advice
from jobs.reporting.metrics import Metrics
from pipeline.files import replacing
from pipeline.serving.commands import refusals, serve_commands
from pipeline.serving.pair import Pair
from pipeline.training.checkpoint import RunState

WIDTH = 400  # of a chart's plotting area
HEIGHT = 150
POINTS = 120
SAMPLES = 4
SCORES = {"expected, greedy": "expected_greedy", "expected, sampled": "expected_sampled"}


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # name -> points, in the plotting area
    ticks: list[tuple[float, str]]


def _averaged(log: list[Metrics], key: str) -> list[tuple[float, float]]:
    """Return at most about POINTS means of (step, value), none of them across a change of stage."""
    size = math.ceil(len(log) / POINTS)
    known = [(index // size, metrics) for index, metrics in enumerate(log) if metrics.get(key) is not None]
    means = []
    for _, group in groupby(known, lambda pair: (pair[0], pair[1].get("stage"))):
        step, value = np.mean([(metrics["step"], metrics[key]) for _, metrics in group], 0)
        means.append((float(step), float(value)))
    return means


def _chart(title: str, log: list[Metrics], series: dict[str, str], steps: int) -> Chart | None:
    lines = {name: _averaged(log, key) for name, key in series.items()}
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


def _loss_chart(log: list[Metrics], steps: int) -> Chart | None:
    """Give each stage a line of its own, as their losses are different quantities."""
    by_stage = [{**metrics, f"loss in {metrics['stage']}": metrics["loss"]} for metrics in log]
    return _chart("Loss", by_stage, {metrics["stage"]: f"loss in {metrics['stage']}" for metrics in log}, steps)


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
    metrics: list[Metrics],
    scores: list[Metrics],
    scored_on: str,
    spent: dict[str, Any],
    measured: dict[str, Any] | None,
    samples: list[dict[str, Any]],
) -> Path:
    """Write the report of a finished run. `settings` is the masked view."""
    steps = state.step
    expected = "Expected accepted length on training blocks, at temperature 1"
    charts = [
        _chart(f"Accepted length on {scored_on}", scores, SCORES, steps),
        _loss_chart(metrics, steps),
        _chart(expected, metrics, {"": "expected_accept_length"}, steps),
        _chart("Learning rate", metrics, {"": "learning_rate"}, steps),
        _chart("Tokens a second", metrics, {"": "tokens_per_second"}, steps),
    ]
    switches = [
        (WIDTH * before["step"] / steps, after["stage"])
        for before, after in pairwise(metrics)
        if before["stage"] != after["stage"]
    ]
    settings = {**settings, "drafter": {"kind": state.drafter_kind, **state.drafter}}
    template = (files("jobs.reporting") / "report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        kind=state.drafter_kind,
        target=state.target_path,
        steps=steps,
        logged_steps=len(metrics),
        width=WIDTH,
        height=HEIGHT,
        charts=[chart for chart in charts if chart],
        switches=switches,
        measured=measured,
        spent=spent,
        samples=samples,
        commands=serve_commands(pair, folder / "draft"),
        refusals=refusals(pair),
        load_advice=load_advice(measured) if measured else None,
        difference_advice=difference_advice(measured) if measured else None,
        training_advice=training_advice(scores, steps * settings["train"]["batch_size"] / spent["train_samples"]),
        settings=[(key, json.dumps(value, ensure_ascii=False)) for key, value in flatten(settings)],
    )
    with replacing(folder / "report.html") as file:
        file.write_text(page, encoding="utf-8")
    return folder / "report.html"
