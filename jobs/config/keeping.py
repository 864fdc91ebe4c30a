"""Work that has begun keeps the settings that decide its result."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from jobs.config.loading import Invocation
from jobs.config.merging import Written
from jobs.config.schema import DECIDING, Settings
from jobs.config.secrets import give_again, masked
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, is_among, values_of
from pipeline.errors import UserError, require
from pipeline.masking import MASK

RECIPE_CHOICES = ("primary", "experiment", "drafter", "schedule", "data")
CHOSEN_BY = {"drafter": "drafter.kind", "schedule": "schedule"}
SHOWN_CHANGES = 4


@dataclass(frozen=True)
class KeptSettings:
    """What was stored when the work began."""

    values: Values  # by dotted key, or by section
    choices: dict[str, str] | None = None  # the groups and the recipe that were chosen, if that is known
    derived: Values = field(default_factory=dict)  # what unset keys came to. Giving one that value changes nothing.


def deciding_values(settings: Settings, keys: Collection[str] = DECIDING) -> Values:
    return _chosen(masked(values_of(settings)), keys)


def _chosen(values: Values, keys: Collection[str]) -> Values:
    return {key: reduce(dict.__getitem__, key.split("."), values) for key in keys}


def as_begun(invocation: Invocation, kept: KeptSettings) -> tuple[Settings, list[str]]:
    """Return the settings to go on with, and a warning if defaults or recipes have changed under them.

    A change that the user asks for, by typing it or by choosing another recipe, is refused.
    """
    asked = _asked_for(invocation.written, kept.choices)
    present = deciding_values(invocation.settings, kept.values)
    then, now = (dict(flatten(values)) for values in (kept.values, present))
    changed = [key for key in then | now if now.get(key) not in (then.get(key), kept.derived.get(key, then.get(key)))]
    refuse_changes(invocation.folder, then, {**then, **{key: now.get(key) for key in changed if is_among(key, asked)}})

    given = _chosen(values_of(invocation.settings), kept.values)
    settings = with_values(invocation.settings, _unmasked(kept.values, present, given))
    said = _described(then, {**then, **{key: now[key] for key in changed if now.get(key) is not None}})
    return settings, [f"The run keeps the settings that it began with: {said}."] if said else []


def _unmasked(kept: Any, present: Any, given: Any, key: str = "") -> Any:
    """Return the kept values with the secrets that are given now. `present` is the masked view of those."""
    if kept == present:
        return given
    if isinstance(kept, dict):
        present, given = (one if isinstance(one, dict) else {} for one in (present, given))
        return {name: _unmasked(kept[name], present.get(name), given.get(name), f"{key}.{name}") for name in kept}
    require(MASK not in str(kept), give_again(key.lstrip(".")))
    return kept


def _asked_for(written: Written, choices: dict[str, str] | None) -> set[str]:
    """Return the keys that the user means to set now. Those of the run's own recipe are not among them."""
    through_variables = {
        key for key, value in flatten(written.values) if any(f"${{{name}}}" in str(value) for name in written.typed)
    }
    asked = {*written.typed, *through_variables}
    if choices is None:  # any recipe may be the run's own, but a drafter or a schedule that is chosen must be
        return asked | {key for group, key in CHOSEN_BY.items() if group in written.choices}
    chosen = {(group, name) for group, name in written.choices.items() if group in RECIPE_CHOICES}
    return asked if chosen - {("primary", "config")} <= choices.items() else asked | written.keys


def refuse_changes(folder: Path, then: Values, now: Values) -> None:
    if changes := _described(then, now):
        raise UserError(
            f"{folder} holds a run with other settings: {changes}. Give the settings that it began with to resume. "
            "To start afresh, choose another output_dir. To start from this run's weights, also set train.init_from "
            "to its draft folder."
        )


def _described(then: Values, now: Values) -> str:
    changes = [f"{key} ({then.get(key)} then, {value} now)" for key, value in now.items() if then.get(key) != value]
    return "; ".join(changes[:SHOWN_CHANGES])
