"""The schema as text: `--help`, and the tables of docs/configuration.md, which running this module rewrites."""

import json
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from jobs.config.schema import COMMON, Settings
from jobs.config.secrets import masked
from jobs.config.values import CONF, GROUPS, Values, flatten, is_among

STAGE = "schedule.stages.NAME"
GENERATED = re.compile(r"(?<=<!-- made by python -m jobs.config.reference -->\n).*(?=<!-- end -->)", re.DOTALL)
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


def reference_tables() -> str:
    tables: dict[str, list[str]] = {}
    for entry in entries():
        section, dot, _ = entry.key.partition(".")
        default = "" if entry.default in (None, MISSING, {}) else f"`{_shown(entry.default)}`"
        tables.setdefault(f"`{section}`" if dot else "General", []).append(
            f"| `{entry.key}` | {default} | {entry.meaning} |"
        )
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return "".join(f"\n### {title}\n\n{head}" + "\n".join(rows) + "\n" for title, rows in tables.items()) + "\n"


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")


if __name__ == "__main__":
    page = Path(sys.argv[1]) if sys.argv[1:] else CONF.parent / "docs" / "configuration.md"
    page.write_text(GENERATED.sub(lambda match: reference_tables(), page.read_text(encoding="utf-8")), encoding="utf-8")
