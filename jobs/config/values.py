"""Settings as plain nested values."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, asdict, fields
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from jobs.config.schema import DEFAULT_SCHEDULE, INPUTS, LONGEST_SAMPLE, LOOKUP, OPEN, Settings
from pipeline.errors import require

Values = dict[str, Any]
CONF = Path(__file__).parents[2] / "conf"
GROUPS = ("drafter", "target", "data", "schedule", "cluster", "experiment")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def flatten(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def values_of(settings: Settings) -> Values:
    return json.loads(json.dumps({**asdict(settings), "drafter": settings.drafter.values()}))


@cache
def shipped(name: str) -> Any:
    """Return the values in one of conf/'s files, such as `experiment/demo`. Do not change them."""
    return OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))


def default_values(command: str | None = None) -> Values:
    values: Values = {}
    for entry in fields(Settings):
        if entry.default is not MISSING:
            values[entry.name] = entry.default
        elif entry.default_factory is not MISSING:
            values[entry.name] = asdict(entry.default_factory())
        else:
            values[entry.name] = shipped(f"schedule/{DEFAULT_SCHEDULE}")
    if command in ("build", "train", "eval", "export"):
        values["target"]["path"] = None  # the user names it, or the drafter does
    if command == "regenerate":
        values["decode"]["max_new_tokens"] = LONGEST_SAMPLE
    del values["drafter"]["own_options"]
    return json.loads(json.dumps(values))


def input_paths(settings: Settings) -> dict[str, list[str]]:
    given = dict(flatten(values_of(settings)))
    given["eval.against"] = [name for name in settings.eval.against if name != LOOKUP]
    return {key: given[key] if isinstance(given[key], list) else [given[key]] for key in INPUTS if given[key]}


def close_key(key: str, known: Sequence[str]) -> str | None:
    close = difflib.get_close_matches(key, known, 1) or [name for name in known if name.endswith(f".{key}")]
    return close[0] if close else None


def no_such_setting(key: str, known: Sequence[str] | None = None) -> str:
    close = close_key(key, known or [*dict(flatten(default_values())), *GROUPS])
    hint = f"Did you mean {close}?" if close else "Add --help --all to the command to list its settings."
    return f"There is no setting {key}. {hint}"


def check_text(key: str, value: object) -> None:
    text = json.dumps([key, value], ensure_ascii=False, default=str)
    require(
        not NOT_TEXT.search(text) and not re.search(r"(?<!\\)(\\\\)*\\u0000", text),
        f"{key} holds a character that is not valid text. Type it again, or rename the file, in UTF-8.",
    )


def is_among(key: str, names: Collection[str]) -> bool:
    """Tell whether the key is one of these, or lies in a section that is."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def is_setting(key: str) -> bool:
    """Tell whether the key is a setting or a section. Any key passes in an open section, and is checked later."""
    return is_among(key, OPEN) or any(is_among(known, [key]) for known, _ in flatten(default_values()))


def set_value(values: Values, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[name] = value
