"""Where each figure goes in W&B, whose sections follow the part before the slash."""

from dataclasses import asdict
from typing import Any

from jobs.config.schema import LOOKUP
from jobs.config.secrets import scrubbed
from jobs.reporting.metrics import StepMetrics
from jobs.reporting.summary import Measured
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
RESULTS = (
    *("deploy", "deploy_reason", "command", "timed_with", "cache_lost", "speedup"),
    *("accept_length", "accept_length_interval", "prompts_trained_on"),
)
RESULTS_AT_A_LOAD = (
    *("speedup", "speedup_interval", "gain", "gain_interval"),
    *("tokens_per_second", "first_token_seconds", "p95_seconds"),
)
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


def result_row(measured: Measurement | None) -> Row:
    if measured is None:
        return {"result/deploy": Measured.deploy, "result/deploy_reason": Measured.deploy_reason}
    figures = {name: getattr(measured, name) for name in RESULTS}
    figures["winner"] = measured.winner.title if measured.winner else None
    for one in measured.speed:
        figures |= {f"{name}_at_{one.concurrency}": getattr(one, name) for name in RESULTS_AT_A_LOAD}
    figures["lookup_accept_length"] = next((one.accept_length for one in measured.against if one.name == LOOKUP), None)
    row: Row = {}
    for name, value in figures.items():
        if isinstance(value, list):
            row |= {f"{name}_low": value[0], f"{name}_high": value[1]}
        elif value is not None:
            row[name] = scrubbed(value) if isinstance(value, str) else value
    return {f"result/{name}": value for name, value in row.items()}
