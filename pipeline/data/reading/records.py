"""A record as it was read, and the limits that every record is held to."""

import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pipeline.errors import UserError

MAX_CHARACTERS = 8 * 2**20
MAX_NESTING = 64
MAX_BLANK = 2**20  # characters between two records
BAD_BYTES = "is not valid UTF-8 (set data.encoding)"


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    value: Any = None
    problem: str | None = None  # why it could not be read
    characters: int = 0


class TooLong(UserError):
    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters a record. "
            "Save one shorter record a line."
        )


def too_blank(where: str) -> UserError:
    return UserError(f"{where} follows more than the limit of {MAX_BLANK:,} blank characters. Remove the blank lines.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels. Flatten or remove it.")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def measured_record(where: str, value: Any) -> Record:
    """Make a record of a value that did not come as text. It is as long as its JSON."""
    try:
        text = as_json(value)
    except RecursionError:
        raise too_deep(where) from None
    if len(text) > MAX_CHARACTERS:
        raise TooLong(where)
    return Record(where, within_nesting(value, text, where), characters=len(text))


def parse_json(text: str, where: str) -> Any:
    """Raise ValueError for text that is not JSON, and UserError past the limit on nesting."""
    try:
        return within_nesting(json.loads(text), text, where)
    except RecursionError:
        raise too_deep(where) from None


def within_nesting(value: Any, text: str, where: str) -> Any:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return value
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]
    if level:
        raise too_deep(where)
    return value
