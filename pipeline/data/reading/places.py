"""A place in a record. What stands there is opened when it is looked at, if a tool has wrapped it."""

import ast
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.content import Fields, fields_of, structured
from pipeline.data.reading.records import as_json, parse_json

# Words in a name that say nothing about whose side it is on.
PLAIN_WORDS = {
    *("body", "json", "text", "value", "data", "payload", "content", "message", "messages"),
    *("raw", "full", "final", "llm", "model", "api", "http", "span", "proxy", "server", "chat"),
}
JSON_TEXT = re.compile(r'\s*(?:[\[{]|"(?:[\[{]|data:|event:))')
PYTHON_TEXT = re.compile(r"\s*\[*\{'")  # as pandas writes a list or an object into a table


def opened(value: Any, where: str) -> Any:
    """Return the list or object that a text holds, or else the value as it is."""
    if isinstance(value, str) and PYTHON_TEXT.match(value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse_json(as_json(ast.literal_eval(value.strip())), where)
    elif isinstance(value, str) and JSON_TEXT.match(value):
        inner = structured(value, where)
        return value if inner is value else opened(inner, where)
    return _untyped(value) if _is_typed(value) else value


def _is_typed(value: Any) -> bool:
    """OpenTelemetry's protocol writes an object as [{"key": "a", "value": {"stringValue": "b"}}]."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, dict) and item.keys() == {"key", "value"} for item in value)
    return isinstance(value, dict) and value.keys() == {"kvlistValue"}


def _untyped(value: Any) -> Any:
    if isinstance(value, list):
        return {str(item["key"]): _untyped(item["value"]) for item in value} if _is_typed(value) else value
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    values = inner.get("values", []) if isinstance(inner, dict) else None
    if not isinstance(values, list):
        return inner
    return [_untyped(item) for item in values] if column_name(kind) == "array_value" else _untyped(values) or {}


@dataclass(frozen=True, eq=False)
class Place:
    raw: Any
    where: str
    name: str = ""
    parent: "Place | None" = None

    @cached_property
    def value(self) -> Any:
        return opened(self.raw, self.where)

    @cached_property
    def fields(self) -> Fields:
        return fields_of(self.value, "a column") if isinstance(self.value, dict) else {}

    @cached_property
    def children(self) -> dict[str, "Place"]:
        return {name: self.holding(item, name) for name, item in self.fields.items() if item not in ("", [], {}, "{}")}

    @cached_property
    def line(self) -> list["Place"]:
        """This place, and those around it out to the record."""
        return [self, *self.parent.line] if self.parent else [self]

    @property
    def path(self) -> str:
        return ".".join(place.name for place in reversed(self.line) if place.name)

    @property
    def is_in_text(self) -> bool:
        return any(isinstance(place.raw, str) for place in self.line)

    def holding(self, value: Any, name: str = "") -> "Place":
        return Place(value, self.where, name, self)

    def item(self, number: int) -> "Place | None":
        is_there = isinstance(self.value, list) and number < len(self.value)
        return self.holding(self.value[number], str(number)) if is_there else None

    def is_named(self, words: Collection[str]) -> bool:
        """`response_body` is named for a response. `response_format` is not."""
        own = set(self.name.split("_")) - PLAIN_WORDS
        return bool(own) and all(word in words for word in own)

    def named(self, *names: str) -> Iterator["Place"]:
        return (self.children[name] for name in names if name in self.children)

    def at(self, path: str) -> "Place | None":
        """Follow a dotted path through objects, lists and JSON text."""
        by_letters = {name.replace("_", ""): child for name, child in self.children.items()}
        step, _, rest = path.partition(".")
        for name, left in ((path, ""), (step, rest)):
            name = column_name(name)
            found = self.children.get(name) or by_letters.get(name.replace("_", ""))
            if found := found or (self.item(int(name)) if name.isdecimal() else None):
                return found.at(left) if left else found
        return None
