"""Defaults and recipes as they were, for the runs that began with them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from jobs.config.flags import CONF
from jobs.config.schema import Settings
from jobs.config.values import Values, flatten, values_of
from pipeline.training.checkpoint import Checkpoints

DEFAULTS_VERSION = 2  # raise it whenever a default or a recipe changes what a run computes, and list the old values
FIRST_DEFAULTS = {"train.rate_schedule": "cosine", "train.head_coverage": None, "train.narrow_correction": False}
FIRST_RECIPES: dict[str, Values] = {
    "demo": {
        "drafter.layers": 1,
        "drafter.intermediate_size": None,
        "train.epochs": 3,
        "train.anchors": 16,
        "data.limit": 180,
    },
    "gsm8k_cpu": {"drafter.intermediate_size": None, "train.steps": 1500, "train.learning_rate": 1e-3},
}


def earlier_values(folder: Path, settings: Settings, experiment: str | None, given: Collection[str]) -> Values:
    """Return what the run in this folder began with, among the keys that have changed since and are not given."""
    state = Checkpoints(folder / "checkpoints").unchecked_state()
    if state is None or state.get("defaults_version", 1) != 1:
        return {}
    values: Values = dict(FIRST_DEFAULTS)
    for name, old in FIRST_RECIPES.items():
        if experiment == name or (experiment and _builds_on(name, settings, old.keys() - set(given))):
            values |= old
    return {key: value for key, value in values.items() if key not in given}


def _builds_on(name: str, settings: Settings, keys: Collection[str]) -> bool:
    """Tell whether a recipe of the user's own has taken these values over from ours."""
    ours: Any = OmegaConf.to_container(OmegaConf.load(CONF / "experiment" / f"{name}.yaml"))
    recipe, composed = (dict(flatten(values)) for values in (ours, values_of(settings)))
    return all(composed[key] == recipe[key] for key in keys)
