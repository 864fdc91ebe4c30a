"""Records from JSON Lines, from an array, and from a document such as {"data": [...]}."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ijson

from pipeline.data.reading.columns import KNOWN_COLUMNS, column_name
from pipeline.data.reading.records import (
    BAD_BYTES,
    MAX_BLANK,
    MAX_CHARACTERS,
    Record,
    TooLong,
    measured_record,
    parse_json,
    too_blank,
    too_deep,
    within_nesting,
)
from pipeline.data.reading.text_files import UNDECODED, DataFile
from pipeline.errors import UserError, first_line, require

WRAPPERS = ("data", "rows", "examples", "items", "records", "train")
CHUNK = 2**16
GAP = re.compile(r"[\s,]*")
LOG_PREFIX = re.compile(r"\A\[?\d{4}-\d\d-\d\d[T ][^{\n]*")  # a logger puts the time before each line


def read_json(file: DataFile, start: str) -> Iterator[Record]:
    """`start` is the beginning of the text, without white space."""
    start = LOG_PREFIX.sub("", start)
    first, _, rest = start.partition("\n")
    lines_of_lists = first.rstrip().endswith("]") and rest.lstrip().startswith("[")
    laid_out = first.strip() == "{" or (start.startswith("{") and first.rstrip().endswith("["))
    spans_lines = laid_out or (start.startswith("[") and not lines_of_lists)
    records = _read_values(file) if spans_lines else _read_lines(file)
    try:
        yield from islice(records, 1)
    except TooLong as too_long:  # what looked like the first record may be a document that holds them all
        records = _read_large_document(file, too_long)
    yield from records


def _records_in(where: str, value: Any, text: str) -> Iterator[Record]:
    wrapped = _wrapped(value)
    if UNDECODED.search(text):
        yield Record(where, problem=BAD_BYTES)
    elif wrapped:
        yield from (measured_record(f"{where} item {number}", item) for number, item in enumerate(wrapped, 1))
    else:
        yield Record(where, value, characters=len(text))


def _wrapped(value: Any) -> list[Any] | None:
    if not isinstance(value, dict) or any(column_name(key) in KNOWN_COLUMNS for key in value):
        return None
    found = [item for key, item in value.items() if key in WRAPPERS]
    return found[0] if len(found) == 1 and isinstance(found[0], list) else None


def _read_lines(file: DataFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            where = f"{file.name} line {number}"
            try:
                yield from _records_in(where, parse_json(LOG_PREFIX.sub("", line) or line, where), line)
            except ValueError:
                yield Record(where, problem="is not valid JSON")


def _read_large_document(file: DataFile, too_long: TooLong) -> Iterator[Record]:
    """Stream the array that the document wraps, or raise `too_long` if it wraps none."""
    since_an_item = 0

    def read(size: int) -> bytes:
        nonlocal since_an_item
        since_an_item += size
        if since_an_item > MAX_CHARACTERS + 2 * size:
            raise too_long
        return text.read(size).encode()

    with file.text() as text:
        events = ijson.parse(SimpleNamespace(read=read), use_float=True)
        key = _wrapper_key(events)
        if key is None:
            raise too_long
        try:
            for number, item in enumerate(ijson.items(events, f"{key}.item"), 1):
                yield measured_record(f"{file.name} item {number}", item)
                since_an_item = 0
                too_long = TooLong(f"{file.name} item {number + 1}")
        except ijson.JSONError as error:
            raise UserError(
                f"{file.name} is not valid JSON ({first_line(error)}). Mend it, or save it as JSON Lines."
            ) from error


def _wrapper_key(events: Iterator[tuple[str, str, Any]]) -> str | None:
    with suppress(ijson.JSONError):
        for prefix, event, _ in events:
            if event == "start_array" and prefix in WRAPPERS:
                return prefix
            if prefix == "item" or column_name(prefix) in KNOWN_COLUMNS:
                break
    return None


def _read_values(file: DataFile) -> Iterator[Record]:
    """Read the items of an array, or objects that span several lines each.

    Not with ijson, which gives up on a whole file at one NaN, as pandas writes them, a last comma or a bad byte.
    """
    decoder = json.JSONDecoder()
    buffer = ""
    at = 0
    line = 1
    blank = 0
    in_array = False
    may_open = True
    with file.text() as text:
        while True:
            gap = GAP.match(buffer, at)
            assert gap is not None
            line += gap[0].count("\n")
            at = gap.end()
            where = f"{file.name} line {line}"
            blank += len(gap[0])
            if blank > MAX_BLANK:
                raise too_blank(where)
            if (in_array and buffer.startswith("]", at)) or (may_open and buffer.startswith("[", at)):
                at += 1
                in_array = not in_array
                may_open = not in_array
                continue
            try:
                value, end = decoder.raw_decode(buffer, at)
            except RecursionError:
                raise too_deep(where) from None
            except json.JSONDecodeError as error:
                if len(buffer) - at > MAX_CHARACTERS:
                    raise TooLong(f"{where} is not valid JSON, or") from None
                more = text.read(max(CHUNK, len(buffer) - at))
                if not more:
                    require(at == len(buffer) and not in_array, f"{where} is not valid JSON ({error.msg}). Mend it.")
                    return
                buffer = buffer[at:] + more
                at = 0
                continue
            item = buffer[at:end]
            if len(item) > MAX_CHARACTERS:
                raise TooLong(where)
            yield from _records_in(where, within_nesting(value, item, where), item)
            line += item.count("\n")
            at = end
            blank = 0
            may_open = False
