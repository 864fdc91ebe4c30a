"""The plain values in a record: objects, JSON text, and text in its several wrappings."""

from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.records import MAX_NESTING, parse_json

Fields = dict[str, Any]
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class SkipRecord(Exception):
    """The record cannot be used. The message completes 'the record ...', and is what skips are counted by."""


def structured(value: Any, where: str) -> Any:
    """Parse the value if it is JSON text, which is how tables and many JSON files hold lists and objects."""
    try:
        return parse_json(value, where) if isinstance(value, str) else value
    except ValueError:
        return value


def fields_of(value: Any, what: str) -> Fields:
    """Return an object's fields under their usual spellings, without the null ones. Dotted names are nested."""
    if not isinstance(value, dict):
        raise SkipRecord(f"has {what} that is not an object")
    fields = {column_name(key): item for key, item in value.items() if item is not None}
    return _nested(fields, MAX_NESTING) if any("." in name for name in fields) else fields


def _nested(flat: Fields, levels: int) -> Fields:
    """Tracers and tables flatten {"a": [{"b": 1}]} into {"a.0.b": 1}."""
    fields: Fields = {}
    groups: dict[str, Fields] = {}
    for name, item in flat.items():
        outer, _, rest = name.partition(".")
        if rest and levels and outer not in flat:
            groups.setdefault(outer, {})[rest] = item
            fields[outer] = None
        else:
            fields[name] = item
    for outer, group in groups.items():
        inner = _nested(group, levels - 1)
        is_list = all(name.isdecimal() and len(name) < 10 for name in inner)
        fields[outer] = [inner[name] for name in sorted(inner, key=int)] if is_list else inner
    return fields


def filled(fields: Fields) -> Fields:
    return {name: item for name, item in fields.items() if item != "" and item != []}


def first_of(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def kind_of(part: Fields) -> str:
    if "type" in part:
        return column_name(str(part["type"])).removesuffix("_delta")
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
