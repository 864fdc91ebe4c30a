"""The schema as text, for `--help`."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from typing import Any

from jobs.config.schema import COMMON, Settings
from jobs.config.secrets import masked
from jobs.config.values import CONF, GROUPS, Values, flatten, is_among

STAGE = "schedule.stages.NAME"
MEANING_COLUMN = 44


@dataclass(frozen=True)
class Entry:
    key: str
    default: Any
    meaning: str

    @classmethod
    def of(cls, prefix: str, declared: Field[Any], owner: str = "") -> "Entry":
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        return cls(prefix + declared.name, default, owner + declared.metadata.get("description", ""))


def entries(section: Any = Settings, prefix: str = "", with_method: bool = True) -> Iterator[Entry]:
    """A stage's keys and each drafter's own are declared in the method, whose import takes seconds."""
    for declared in fields(section):
        if declared.name in ("schedule", "own_options"):
            yield from _entries_of_the_method(declared.name) if with_method else ()
        elif is_dataclass(declared.default_factory):
            yield from entries(declared.default_factory, f"{prefix}{declared.name}.", with_method)
        else:
            yield Entry.of(prefix, declared)


def _entries_of_the_method(name: str) -> Iterator[Entry]:
    from pipeline.drafters.registry import drafter_types
    from pipeline.training.schedule import Stage

    if name == "schedule":
        yield from entries(Stage, f"{STAGE}.")
        return
    for config in sorted(drafter_types(), key=lambda config: config.kind):
        for declared in fields(config):
            if declared.name in config.own_options():
                yield Entry.of("drafter.", declared, owner=f"`{config.kind}`: ")


def group_choices() -> dict[str, list[str]]:
    return {group: sorted(file.stem for file in (CONF / group).glob("*.yaml")) for group in GROUPS}


def help_text(merged: Values, sections: tuple[str, ...], every_key: bool) -> str:
    """List the keys of these sections, each with its present value and its meaning."""
    values = dict(flatten(masked(merged)))
    lines = []
    for entry in entries(with_method=every_key):
        if not is_among(entry.key, sections) or not (every_key or is_among(entry.key, COMMON)):
            continue
        pattern = re.escape(entry.key).replace("NAME", r"[^.]+") + r"(\..+)?"
        present = {key: value for key, value in values.items() if re.fullmatch(pattern, key)}
        for key, value in (present or {entry.key: entry.default}).items():
            setting = f"  {key}={_shown(value)}  ".ljust(MEANING_COLUMN)
            lines.append(setting + entry.meaning.replace("`", ""))
    lines.append("\nGroups, which set several keys at once:")
    for group, choices in group_choices().items():
        if group == "experiment" or group in sections:
            lines += textwrap.wrap(f"{group}={', '.join(choices)}", 120, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
