"""The one merge of settings: defaults < a saved run < the user. It reads and writes no file."""

import json
import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jobs.config.schema import Settings
from jobs.config.secrets import remember_secrets
from jobs.config.values import GROUPS, Values, close_key, flatten, no_such_setting, set_value
from pipeline.errors import UserError, first_line, require

# A key that is typed unsets the one that would otherwise win over it.
OUTRANKED = {"decode.max_new_tokens": "regenerate.max_new_tokens", "decode.batch_size": "regenerate.batch_size"}


@dataclass(frozen=True)
class Written:
    """What the user wrote for one job: on the command line or in a call, and in the groups and recipes chosen there."""

    values: Values = field(default_factory=dict)
    typed: frozenset[str] = frozenset()  # the keys that come from no file
    deleted: Collection[str] = ()  # by `~key`
    added_again: Values = field(default_factory=dict)  # what is typed under a deleted key
    choices: dict[str, str] = field(default_factory=dict)  # of each group, and of the primary config
    has_own_schedule: bool = False  # which replaces the one below it, rather than changing its stages
    subfolder: str = ""  # of a job in a sweep
    varied: dict[str, str] = field(default_factory=dict)  # its values of the keys that differ within the sweep

    @property
    def keys(self) -> set[str]:
        """All that are set, by whatever means."""
        return {key for key, value in flatten(self.values) if value != {}}


def merge(defaults: Values, saved: Values, written: Written) -> tuple[Values, list[str]]:
    """Return the values with their interpolations resolved, and warnings about the user's own variables.

    A plan comes just above the defaults. It needs this result to choose by, so it fills in the other keys afterwards.
    """
    below = _on_top(defaults, saved, replaced="schedule")
    if "train.epochs" in written.typed:
        set_value(below, "train.steps", None)
    values = _on_top(below, written.values, replaced="schedule" if written.has_own_schedule else None)
    for key in written.deleted:
        require(_delete(values, key) or saved, no_such_setting(key))  # a saved run has it deleted already
    for key, value in written.added_again.items():
        set_value(values, key, deepcopy(value))
    for key, outranked in OUTRANKED.items():
        if key in written.typed and outranked not in written.typed:
            set_value(values, outranked, None)

    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"The settings cannot be read: {first_line(error).rstrip('.')}. Check each ${{…}}.") from error
    remember_secrets(resolved)
    sections = [entry.name for entry in fields(Settings)]
    text = json.dumps(values, default=str)
    notes = []
    for name in [name for name in resolved if name not in sections]:
        variable = resolved.pop(name)
        if not re.search(rf"\$\{{[^}}]*\b{re.escape(str(name))}\b", text):
            notes.append(_unused(str(name), variable, [*sections, *dict(flatten(defaults))]))
    return resolved, notes


def _on_top(below: Values, above: Values, replaced: str | None = None) -> Values:
    merged = deepcopy(below)
    for name, value in above.items():
        are_sections = isinstance(value, dict) and isinstance(below.get(name), dict) and name != replaced
        merged[name] = _on_top(below[name], value) if are_sections else deepcopy(value)
    return merged


def _delete(values: Any, key: str) -> bool:
    *sections, name = key.split(".")
    for section in sections:
        values = values.get(section) if isinstance(values, dict) else None
    return isinstance(values, dict) and values.pop(name, key) is not key


def _unused(name: str, value: object, keys: list[str]) -> str:
    """Return a warning about a key at the top that nothing refers to, or refuse one that looks like a mistake."""
    holds_settings = isinstance(value, dict) and (name in GROUPS or value.keys() & set(keys))
    require(
        not holds_settings,
        f"The settings in the file of {name} were read as '{name}.KEY'. Start that file with: # @package _global_",
    )
    close = close_key(name, keys)
    is_misspelt = close is not None and (close.endswith(f".{name}") or abs(len(close) - len(name)) < 2)
    require(not is_misspelt, no_such_setting(name, keys))
    return f"{name} is not a setting, and no setting refers to it."
