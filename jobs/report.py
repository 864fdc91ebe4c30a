"""report.html: one file with no scripts and nothing to fetch. Every value in it is escaped."""

import json
from dataclasses import asdict, dataclass
from importlib.resources import files
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jobs.metrics import time_spent
from jobs.overrides import flatten
from jobs.planning import Run
from pipeline.checkpoint import Checkpoint
from pipeline.export import serve_commands
from pipeline.files import replacing

WIDTH, HEIGHT = 400, 150  # of a chart's plotting area
POINTS = 120
SAMPLES = 4
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # name -> points, in the plotting area
    ticks: list[tuple[float, str]]


def _averaged(rows: Rows, key: str) -> list[tuple[float, float]]:
    """At most about POINTS means, none of them across a change of stage."""
    size = -(-len(rows) // POINTS)
    known = ((index, row) for index, row in enumerate(rows) if row.get(key) is not None)
    groups = groupby(known, lambda pair: (pair[0] // size, pair[1].get("stage")))
    return [tuple(np.mean([(row["step"], row[key]) for _, row in group], 0).tolist()) for _, group in groups]


def _chart(title: str, rows: Rows, series: dict[str, str], steps: int) -> Chart | None:
    lines = {name: _averaged(rows, key) for name, key in series.items()}
    values = [value for points in lines.values() for _, value in points]
    if not values:
        return None
    low, span = min(values), max(values) - min(values) or abs(values[0]) or 1
    placed = {
        name: [
            (round(WIDTH * step / steps, 1), round(HEIGHT * (1 - (value - low) / span), 1)) for step, value in points
        ]
        for name, points in lines.items()
    }
    ticks = [(HEIGHT * (1 - share), low + share * span) for share in (0, 0.5, 1)]
    return Chart(title, placed, [(y, f"{value:,.0f}" if value >= 100 else f"{value:.3g}") for y, value in ticks])


def token_roles(generation: dict[str, Any]) -> list[str]:
    """For each output token: an `accepted` proposal, the target's token that `corrected` one, or the `target`'s own."""
    roles = ["target"]
    for one in generation["rounds"]:
        roles += ["accepted"] * one["accepted"] + ["corrected" if one["accepted"] < len(one["proposed"]) else "target"]
    return (roles + ["target"] * len(generation["output_ids"]))[: len(generation["output_ids"])]


def _sample(generation: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    # A character may span tokens, so each piece is what a token adds to the text before it.
    ids, shown, pieces = generation["output_ids"][:400], "", []
    for index, role in enumerate(token_roles(generation)[: len(ids)]):
        text = tokenizer.decode(ids[: index + 1]).rstrip("\ufffd")
        pieces.append((role, text[len(shown) :]))
        shown = max(shown, text, key=len)
    return {"prompt": tokenizer.decode(generation["input_ids"], skip_special_tokens=True)[-600:], "pieces": pieces}


def write_report(
    run: Run, checkpoint: Checkpoint, metrics: Rows, history: Rows, measured: dict[str, Any] | None
) -> Path:
    held_out = {
        "decoded": "accept_length",
        "expected, greedy": "expected_greedy",
        "expected, sampled": "expected_sampled",
    }
    charts = [
        _chart("Loss", metrics, {"": "loss"}, run.steps),
        _chart(
            "Expected accepted length on training blocks, at temperature 1",
            metrics,
            {"": "expected_accept_length"},
            run.steps,
        ),
        _chart("Accepted length on held-out prompts", history, held_out, run.steps),
        _chart("Learning rate", metrics, {"": "learning_rate"}, run.steps),
        _chart("Tokens a second", metrics, {"": "tokens_per_second"}, run.steps),
    ]
    samples = []
    if measured:
        with (run.folder / "eval" / "generations.jsonl").open(encoding="utf-8") as lines:
            samples = [_sample(json.loads(line), run.chat.tokenizer) for line in islice(lines, SAMPLES)]
    state, config = checkpoint.state, run.start.config
    settings = {**asdict(run.settings), "drafter": {"kind": config.kind, **asdict(config)}}
    template = (files("jobs") / "report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        kind=config.kind,
        target=state.target_path,
        steps=run.steps,
        width=WIDTH,
        height=HEIGHT,
        charts=[chart for chart in charts if chart],
        switches=[
            (WIDTH * a["step"] / run.steps, b["stage"]) for a, b in pairwise(metrics) if a["stage"] != b["stage"]
        ],
        measured=measured,
        spent=time_spent(metrics),
        samples=samples,
        commands=serve_commands(state, run.folder / "draft"),
        settings=[
            (key, json.dumps(value, ensure_ascii=False)) for key, value in flatten(settings) if "api_key" not in key
        ],
    )
    with replacing(run.folder / "report.html") as file:
        file.write_text(page, encoding="utf-8")
    return run.folder / "report.html"
