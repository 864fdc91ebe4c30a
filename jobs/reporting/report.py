"""report.html: one file with no scripts and nothing to fetch. Every value in it is escaped."""

import json
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

import blockdraft
from actors.engines.registry import SERVERS, refusals, sizing
from jobs.config.schema import Settings
from jobs.config.secrets import masked, scrubbed
from jobs.config.values import Values, flatten, values_of
from jobs.reporting import evidence
from jobs.reporting.advice import difference_advice
from jobs.reporting.charts import HEIGHT, WIDTH, training_charts
from jobs.reporting.console import counted
from jobs.reporting.metrics import StepMetrics
from jobs.reporting.samples import read_samples
from jobs.reporting.serving import LoggedRequests, chosen_offer, drafter_offers, refused_options
from jobs.reporting.summary import RunSummary
from pipeline.decoding.statistics import Score
from pipeline.files import replacing
from pipeline.serving.figures import Measurement
from pipeline.serving.pair import Pair
from pipeline.training.checkpoint import RunState


def write_report(
    folder: Path,
    state: RunState,
    pair: Pair,
    *,
    settings: Values,
    metrics: list[StepMetrics],
    scores: list[Score],
    advice: str,
    scored_on: str,
    spent: RunSummary,
    hardware: str,
    measured: Measurement | None,
    samples: list[dict[str, Any]],
) -> Path:
    """Write the report of a finished run. `settings` is the masked view."""
    steps = state.step
    switches = [(WIDTH * one.step / steps, after.stage) for one, after in pairwise(metrics) if one.stage != after.stage]
    run = {
        "spent": spent,
        "trained": f"Trained on {hardware}. This report is of {date.today()}, by blockdraft {blockdraft.__version__}.",
        "whole_time": duration(spent.whole_time.seconds),
        "steps_time": duration(spent.seconds),
        "logged_steps": len(metrics),
        "advice": advice,
        "charts": training_charts(metrics, scores, scored_on, steps),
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
