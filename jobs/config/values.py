"""Settings as plain nested values, and back again with one message for what is wrong with them."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, asdict, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jobs.config.schema import Settings
from pipeline.errors import UserError, require

Values = dict[str, Any]
GROUPS = ("drafter", "target", "data", "schedule", "cluster", "experiment")
VALIDATOR = TypeAdapter(Settings)
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# The keys that name files for a command to read.
INPUTS = (
    *("target.path", "data.path", "eval.path", "draft", "checkpoint", "train.init_from"),
    *("decode.json_schema", "decode.ebnf"),
)


def flatten(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def values_of(settings: Settings) -> Values:
    return json.loads(json.dumps({**asdict(settings), "drafter": settings.drafter.values()}))


def default_values() -> Values:
    """Return every default but the schedule's."""
    values: Values = {}
    for entry in fields(Settings):
        if entry.default is not MISSING:
            values[entry.name] = entry.default
        elif entry.default_factory is not MISSING:
            values[entry.name] = asdict(entry.default_factory())
    del values["drafter"]["own_options"]
    return json.loads(json.dumps(values))


def input_paths(settings: Settings) -> dict[str, list[str]]:
    given = dict(flatten(values_of(settings)))
    return {key: given[key] if isinstance(given[key], list) else [given[key]] for key in INPUTS if given[key]}


def close_key(key: str, known: Sequence[str]) -> str | None:
    close = difflib.get_close_matches(key, known, 1) or [name for name in known if name.endswith(f".{key}")]
    return close[0] if close else None


def no_such_setting(key: str, known: Sequence[str] | None = None) -> str:
    close = close_key(key, known or [*dict(flatten(default_values())), *GROUPS])
    hint = f"Did you mean {close}?" if close else "Add --help to the command to list its settings."
    return f"There is no setting {key}. {hint}"


def check_text(key: str, value: object) -> None:
    text = json.dumps([key, value], ensure_ascii=False, default=str)
    require(
        not NOT_TEXT.search(text) and not re.search(r"(?<!\\)(\\\\)*\\u0000", text),
        f"{key} holds a character that is not valid text. Type it again, or rename the file, in UTF-8.",
    )


def validate(values: Values) -> Settings:
    for key, value in flatten(values):
        require(not isinstance(value, bytes), f"{key} is binary. Write it as text.")
        check_text(key, value)
    try:
        return VALIDATOR.validate_python(values)
    except ValidationError as error:
        raise UserError(explain(error)) from error


def explain(error: ValidationError, prefix: str = "") -> str:
    problems = error.errors()
    # A value that may be text or a list fails as both. That it is not of the other type is no news.
    problem = problems[0]
    if problem["loc"][-1:] == ("str",) or "function-after" in str(problem["loc"][-1:]):
        problem = next((one for one in problems[:2] if not one["type"].endswith("_type")), problem)
    parts = [str(part) for part in problem["loc"] if part != "str" and "[" not in str(part)]
    key = ".".join(filter(None, [prefix, *parts]))
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return no_such_setting(key)
    if problem["type"] == "missing":
        return f"{key} is missing, and has no default. Set it."
    if problem["type"] == "dataclass_type":
        return f"{key} is {problem['input']!r}, but it is a section. Set the keys under it, as {key}.KEY=VALUE."
    reason = problem["msg"].replace("Input should", "It should").removeprefix("Value error, ")
    return f"{key} is {problem['input']!r}. {reason}."


def is_given(key: str, given: Collection[str]) -> bool:
    return any(name == key or name.startswith(f"{key}.") for name in given)


def with_values(settings: Settings, changes: Values) -> Settings:
    """Return the settings with these dotted keys changed."""
    values = values_of(settings)
    for key, value in changes.items():
        set_value(values, key, value)
    return validate(values)


def set_value(values: Values, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        values[section] = values.get(section) or {}
        values = values[section]
    values[name] = value
