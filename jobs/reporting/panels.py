"""Where each figure goes in W&B, whose sections follow the part before the slash."""

from dataclasses import asdict
from typing import Any

from jobs.reporting.metrics import StepMetrics
from pipeline.decoding.statistics import Score
from pipeline.serving.figures import Measurement

Row = dict[str, Any]
PANELS = {
    "expected_accept_length": "acceptance/expected_length",
    "learning_rate": "optimizer/learning_rate",
    "gradient_norm": "optimizer/gradient_norm",
    "skipped": "optimizer/skipped",
    "tokens_per_second": "speed/tokens_per_second",
    "seconds": "speed/step_seconds",
    "trainer_wait": "speed/trainer_wait_seconds",
    "capturer_wait": "speed/capturer_wait_seconds",
    "cached_share": "speed/cached_share",
    "target_tokens": "speed/target_tokens",
    "shipped_tokens": "speed/shipped_tokens",
    "blocks": "speed/blocks",
    "loss": "loss/total",
}
# What each section's charts run along. W&B's own step only counts the rows.
AXES = {
    **dict.fromkeys(("loss", "acceptance", "optimizer", "speed"), "step"),
    **{section: f"{section}/step" for section in ("held_out", "training_prompts")},
}


def step_row(metrics: StepMetrics, stages: list[str]) -> Row:
    row: Row = {"step": metrics.step, "optimizer/stage": stages.index(metrics.stage)}
    for name, value in metrics.as_line().items():
        if name in PANELS and value is not None:
            row[PANELS[name]] = float(value)
        elif name.startswith("loss_"):
            row[name.replace("_", "/", 1)] = value
    for position, share in enumerate(metrics.acceptance_by_position or (), 1):
        row[f"acceptance/position_{position:02d}"] = share
    return row


def score_row(section: str, score: Score) -> Row:
    return {f"{section}/{name}": value for name, value in asdict(score).items()}


def result_row(measured: Measurement) -> Row:
    figures = {name: getattr(measured, name) for name in ("accept_length", "speedup", "prompts_trained_on")}
    figures |= {f"speedup_at_{one.concurrency}": one.speedup for one in measured.speed}
    return {f"result/{name}": value for name, value in figures.items() if value}
