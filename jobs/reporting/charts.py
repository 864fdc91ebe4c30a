"""The curves of a training run, as points for the report to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jobs.reporting.metrics import StepMetrics
from pipeline.decoding.statistics import Score

WIDTH = 400  # of a chart's plotting area
HEIGHT = 150
POINTS = 120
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


def training_charts(metrics: list[StepMetrics], scores: list[Score], scored_on: str, steps: int) -> list[Chart]:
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
    return [chart for chart in charts if chart]
