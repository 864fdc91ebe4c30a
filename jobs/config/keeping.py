"""Work that has begun keeps the settings that decide its result."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from jobs.config.loading import Invocation
from jobs.config.schema import DECIDING, Settings
from jobs.config.secrets import masked
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, is_among, values_of
from pipeline.errors import UserError

RECIPE_CHOICES = ("primary", "experiment", "drafter", "schedule", "data")
SHOWN_CHANGES = 4


@dataclass(frozen=True)
class Begun:
    values: Values  # by dotted key, or by section
    choices: dict[str, str] | None = None  # the groups and the recipe that were chosen, if that is known
    derived: Values = field(default_factory=dict)  # what unset keys came to. Giving one that value changes nothing.


def deciding_values(settings: Settings, keys: Collection[str] = DECIDING) -> Values:
    values = masked(values_of(settings))
    return {key: reduce(dict.__getitem__, key.split("."), values) for key in keys}


def as_begun(invocation: Invocation, begun: Begun) -> tuple[Settings, list[str]]:
    """Return the settings to go on with, and a warning if defaults or recipes have changed under them.

    A change that the user asks for, by typing it or by choosing another recipe, is refused.
    """
    written = invocation.written
    chosen = {(group, name) for group, name in written.choices.items() if group in RECIPE_CHOICES}
    is_same_recipe = begun.choices is None or chosen - {("primary", "config")} <= begun.choices.items()
    asked = written.typed if is_same_recipe else written.typed | written.keys
    present = deciding_values(invocation.settings, begun.values)
    then, now = (dict(flatten(values)) for values in (begun.values, present))
    changed = [key for key in then | now if now.get(key) not in (then.get(key), begun.derived.get(key, then.get(key)))]
    refuse_changes(invocation.folder, then, {**then, **{key: now.get(key) for key in changed if is_among(key, asked)}})

    settings = with_values(invocation.settings, {k: v for k, v in begun.values.items() if v != present[k]})
    said = _described(then, {**then, **{key: now[key] for key in changed if now.get(key) is not None}})
    return settings, [f"The run keeps the settings that it began with: {said}."] if said else []


def refuse_changes(folder: Path, then: Values, now: Values) -> None:
    if changes := _described(then, now):
        raise UserError(
            f"{folder} holds a run with other settings: {changes}. Give the settings that it began with to resume. "
            "To start afresh, choose another output_dir; to start warm, also set train.init_from to this run's export."
        )


def _described(then: Values, now: Values) -> str:
    changes = [f"{key} ({then.get(key)} then, {value} now)" for key, value in now.items() if then.get(key) != value]
    return "; ".join(changes[:SHOWN_CHANGES])
