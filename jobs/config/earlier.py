"""Defaults and recipes as they were, for the runs that began with them."""

from collections.abc import Collection
from pathlib import Path

from jobs.config.values import Values
from pipeline.training.checkpoint import Checkpoints

DEFAULTS_VERSION = 2  # raise it whenever a default or a recipe changes what a run computes, and list the old values
FIRST_DEFAULTS = {"train.rate_schedule": "cosine", "train.head_coverage": None, "train.narrow_correction": False}
FIRST_RECIPES: dict[str | None, Values] = {
    "demo": {"drafter.layers": 1, "drafter.intermediate_size": None, "train.epochs": 3, "train.anchors": 16},
    "gsm8k_cpu": {"drafter.intermediate_size": None, "train.steps": 1500, "train.learning_rate": 1e-3},
}


def earlier_values(folder: Path, experiment: str | None, given: Collection[str]) -> Values:
    """Return what the run in this folder began with, among the keys that have changed since and are not given."""
    if Checkpoints(folder / "checkpoints").defaults_version() != 1:
        return {}
    values = {**FIRST_DEFAULTS, **FIRST_RECIPES.get(experiment, {})}
    return {key: value for key, value in values.items() if key not in given}
