"""Records from CSV and TSV, as spreadsheets and scripts save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pipeline.data.reading.columns import KNOWN_COLUMNS, Columns, column_name
from pipeline.data.reading.records import BAD_BYTES, MAX_CHARACTERS, Record
from pipeline.data.reading.text_files import UNDECODED, DataFile
from pipeline.errors import UserError, require

TITLE_LINES = 20  # the header is looked for in as many
FLATTENED = re.compile(r"(attributes|request|response|inputs?|outputs?)\.[\w.]+")  # a column of a log


class _Header(NamedTuple):
    """A candidate. The greatest is the header."""

    likeness: int  # 2 if it names a known column, 1 if it looks like names
    earliness: int
    known_names: int
    cells: int


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """Return the lines before the header, and the delimiter."""
    candidates: dict[_Header, str] = {}
    for delimiter in ",\t;|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line = 0
        for record in reader:
            cells = [cell for cell in record if cell.strip()]
            names = sum(column_name(cell) in known or bool(FLATTENED.fullmatch(cell)) for cell in cells)
            looks_like_names = len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w -]{0,40}", cell) for cell in cells)
            likeness = 2 if names else int(looks_like_names)
            candidates.setdefault(_Header(likeness, -line, names, len(cells)), delimiter)
            line = reader.line_num
    header = max(candidates)
    return -header.earliness, candidates[header]


def _quotes_are_in_order(lines: Iterator[str], delimiter: str) -> bool:
    try:
        deque(csv.reader(lines, delimiter=delimiter, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _not_csv(where: object, error: csv.Error) -> UserError:
    return UserError(f"{where} is not valid CSV ({error}). Check its quotes and its length.")


def read_table(file: DataFile, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_CHARACTERS)
    opening = list(islice(file.lines(), TITLE_LINES))
    if not opening:
        return
    try:
        skipped, delimiter = _find_header(opening, KNOWN_COLUMNS | columns.names())
    except csv.Error as error:
        raise _not_csv(file.name, error) from error
    # Much TSV is written with no regard for quotes.
    unquoted = delimiter == "\t" and not _quotes_are_in_order(islice(file.lines(), skipped, None), delimiter)
    reader = csv.reader(
        islice(file.lines(), skipped, None),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in opening[skipped],
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    header: list[str] = []
    while True:
        where = f"{file.name} line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _not_csv(where, error) from error
        if cells is None:
            return
        if not header:
            header = cells
            names = [column_name(cell) for cell in cells if cell.strip()]
            require(len(set(names)) == len(names), f"{where} names a column twice. Rename one of them.")
        elif cells not in (header, ["```"]) and any(cell.strip() for cell in cells):
            yield _record(where, header, cells)


def _record(where: str, header: list[str], cells: list[str]) -> Record:
    if any(UNDECODED.search(cell) for cell in cells):
        return Record(where, problem=BAD_BYTES)
    if any(cell.strip() for cell in cells[len(header) :]):
        return Record(where, problem="has more cells than the header")
    value = {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if cell}
    return Record(where, value, characters=sum(map(len, cells)))
