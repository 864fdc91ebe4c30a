"""Read rows from one file, one at a time. The format is told from the content wherever that is possible."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from pipeline.data.reading.columns import KNOWN_COLUMNS, Columns, column_name
from pipeline.errors import UserError, first_line, require

SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
MAX_ROW_CHARACTERS = 8 * 2**20
MAX_NESTING = 64
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
TOO_LARGE = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters a row. Save one shorter row a line."
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels. Flatten or remove it."
UNDECODED = re.compile("[\udc80-\udcff]")  # how bytes that are not valid text arrive


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    value: Any = None
    problem: str | None = None  # why the row could not be read


def read_file(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    try:
        with path.open("rb") as raw:
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw)
            start = stream.read(8)
            stream.seek(0)
            require(start[:4] != b"PK\x03\x04", f"{path} is a zip file or a workbook. Unpack it, or save it as CSV.")
            if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _read_columnar(path, stream, start)
                return
            with io.TextIOWrapper(stream, _encoding(start, encoding), errors="surrogateescape", newline="") as text:
                is_table = path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))
                yield from _read_text(path, text, is_table, columns)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Copy or save it again.") from error


def _encoding(start: bytes, default: str) -> str:
    for mark, name in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return name
    return "utf-16-be" if start[:1] == b"\0" else "utf-16-le" if start[1:2] == b"\0" else default


def _read_columnar(path: Path, stream: IO[bytes], start: bytes) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        if start.startswith(b"PAR1"):
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(256)
        elif start.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        rows = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
        for number, row in enumerate(rows, 1):
            require(row.nbytes <= 4 * MAX_ROW_CHARACTERS, f"{path} row {number} {TOO_LARGE}")
            yield Record(f"{path} row {number}", row.to_pylist()[0])
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or save it again.") from error


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        require(len(line) <= MAX_ROW_CHARACTERS, f"{path} line {number} {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def _read_text(path: Path, text: IO[str], is_table: bool, columns: Columns) -> Iterator[Record]:
    start = text.read(2**16).lstrip()
    text.seek(0)
    first, _, rest = start.partition("\n")
    if is_table and not start.startswith("{"):
        return _read_table(path, text, columns)
    lines_of_lists = first.rstrip().endswith("]") and rest.lstrip().startswith("[")
    laid_out = first.strip() == "{" or (start.startswith("{") and first.rstrip().endswith("["))
    if laid_out or (start.startswith("[") and not lines_of_lists):
        return _read_json_values(path, text)
    return _read_json_lines(path, _lines(path, text))


def parse_json(text: str, where: str) -> Any:
    """Raises ValueError for text that is not JSON, and UserError past the limit on nesting."""
    try:
        return _within_nesting(json.loads(text), text, where)
    except RecursionError:
        raise UserError(f"{where} {TOO_DEEP}") from None


def _within_nesting(value: Any, text: str, where: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]
        require(not level, f"{where} {TOO_DEEP}")
    return value


def _json_records(where: str, value: Any, text: str) -> Iterator[Record]:
    if UNDECODED.search(text):
        yield Record(where, problem="is not valid UTF-8 (set data.encoding)")
    elif isinstance(value, dict) and (rows := _wrapped_rows(value)):
        yield from (Record(f"{where} item {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield Record(where, value)


def _wrapped_rows(value: dict[str, Any]) -> list[Any] | None:
    """The rows of a document such as {"data": [...]}."""
    if any(column_name(key) in KNOWN_COLUMNS for key in value):
        return None
    rows = [item for key, item in value.items() if key in ("data", "rows", "examples", "items", "records", "train")]
    return rows[0] if len(rows) == 1 and isinstance(rows[0], list) else None


def _read_json_lines(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path} line {number}"
            try:
                yield from _json_records(where, parse_json(line, where), line)
            except ValueError:
                yield Record(where, problem="is not valid JSON")


def _read_json_values(path: Path, text: IO[str]) -> Iterator[Record]:
    """The items of one array, or objects that span several lines each."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"[\s,]*")
    buffer = ""
    at = 0
    line = 1
    in_array = False
    started = False
    while True:
        skipped = gap.match(buffer, at)
        assert skipped is not None
        line = line + buffer.count("\n", at, skipped.end())
        at = skipped.end()
        where = f"{path} line {line}"
        if buffer[at : at + 1] == ("]" if in_array else "[") and (in_array or not started):
            at, in_array, started = at + 1, not in_array, not in_array
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise UserError(f"{where} {TOO_DEEP}") from None
        except ValueError as error:
            require(len(buffer) - at <= MAX_ROW_CHARACTERS, f"{where} is not valid JSON, or {TOO_LARGE}")
            if more := text.read(max(2**16, len(buffer) - at)):
                buffer = buffer[at:] + more
                at = 0
                continue
            require(
                at == len(buffer) and not in_array,
                f"{where} is not valid JSON ({error.args[0].split(':')[0]}). Mend it.",
            )
            return
        item = buffer[at:end]
        require(len(item) <= MAX_ROW_CHARACTERS, f"{where} {TOO_LARGE}")
        yield from _json_records(where, _within_nesting(value, item, where), item)
        line = line + item.count("\n")
        at = end
        started = True


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """The header's line and the delimiter: the first record that names a known column, or looks like names."""
    choices = []
    for delimiter in ",\t;|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line = 0
        for record in reader:
            cells = [cell for cell in record if cell.strip()]
            names = sum(column_name(cell) in known for cell in cells)
            looks_like_names = len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w -]{0,40}", cell) for cell in cells)
            choices.append(((2 if names else looks_like_names, -line, names, len(cells)), line, delimiter))
            line = reader.line_num
    return max(choices, key=lambda choice: choice[0])[1:]


def _quotes_are_in_order(lines: Iterator[str], delimiter: str) -> bool:
    try:
        deque(csv.reader(lines, delimiter=delimiter, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _read_table(path: Path, text: IO[str], columns: Columns) -> Iterator[Record]:
    def lines(start: int = 0) -> Iterator[str]:
        text.seek(0)
        return islice(_lines(path, text), start, None)

    csv.field_size_limit(MAX_ROW_CHARACTERS)
    opening = list(islice(lines(), 20))
    if not opening:
        return
    try:
        skipped, delimiter = _find_header(
            opening, KNOWN_COLUMNS | {column_name(n) for n in vars(columns).values() if n}
        )
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Check its quotes and its length.") from error
    unquoted = delimiter == "\t" and not _quotes_are_in_order(lines(skipped), delimiter)  # as much TSV is written
    reader = csv.reader(
        lines(skipped),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in opening[skipped],
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    header: list[str] = []
    while True:
        where = f"{path} line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{where} is not valid CSV ({error}). Check its quotes and its length.") from error
        if cells is None:
            return
        if not header:
            header = cells
            names = [column_name(cell) for cell in cells if cell.strip()]
            require(len(set(names)) == len(names), f"{where} names a column twice. Rename one of them.")
        elif cells in (header, ["```"]) or not any(cell.strip() for cell in cells):
            continue
        elif any(UNDECODED.search(cell) for cell in cells):
            yield Record(where, problem="is not valid UTF-8 (set data.encoding)")
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield Record(where, problem="has more cells than the header")
        else:
            pairs = zip(header, cells, strict=False)
            yield Record(where, {name: cell.replace("\r\n", "\n") for name, cell in pairs if cell})
