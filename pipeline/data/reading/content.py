"""The plain values in a record: objects, JSON text, and text in its several wrappings."""

from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.records import parse_json

Fields = dict[str, Any]
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class SkipRecord(Exception):
    """The record cannot be used. The message completes 'the record ...', and is what skips are counted by."""


def structured(value: Any, where: str) -> Any:
    """Tables and many JSON files hold lists and objects as JSON text."""
    try:
        return parse_json(value, where) if isinstance(value, str) else value
    except ValueError:
        return value


def fields_of(value: Any, what: str) -> Fields:
    """Return an object's fields under their usual spellings, without the null ones."""
    if not isinstance(value, dict):
        raise SkipRecord(f"has {what} that is not an object")
    return {column_name(key): item for key, item in value.items() if item is not None}


def first_of(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def kind_of(part: Fields) -> str:
    if "type" in part:
        return str(part["type"]).lower()
    return "text" if "text" in part else next(iter(part), "empty")


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        part = fields_of(content, "content")
        kind = kind_of(part)
        if kind not in TEXT_PARTS:
            raise SkipRecord(f"has {kind[:20]} content, and only text is supported")
        text = first_of(part, "text", "value", "content", "refusal")
        if text is None:
            raise SkipRecord("has a text part without text")
        return text_of(text)
    if not isinstance(content, str | int | float):
        raise SkipRecord("has content that is not text")
    try:
        return str(content).encode().decode()
    except UnicodeEncodeError:
        raise SkipRecord("has half of a Unicode surrogate pair") from None


def at_path(fields: Fields, path: str, where: str) -> Any:
    """Return a column by its name, or by a dotted path through objects, lists and JSON text. None if it is absent."""
    if column_name(path) in fields:
        return fields[column_name(path)]
    value: Any = fields
    for step in path.split("."):
        value = structured(value, where)
        if isinstance(value, dict):
            value = fields_of(value, "a column").get(column_name(step))
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
