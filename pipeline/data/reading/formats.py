"""Read the records of one file, one at a time. The format is told from the content wherever that is possible."""

import lzma
import sys
import zlib
from collections.abc import Iterator
from pathlib import PurePath

from pipeline.data.reading.arrow_files import SIGNATURES, read_arrow
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.json_files import CHUNK, read_json
from pipeline.data.reading.records import Record
from pipeline.data.reading.tables import read_table
from pipeline.data.reading.text_files import DataFile, plain_name
from pipeline.errors import UserError, first_line, require

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".arrow", ".feather", ".csv", ".tsv")


def read_file(file: DataFile, columns: Columns) -> Iterator[Record]:
    try:
        signature = file.start()
        require(
            signature[:4] != b"PK\x03\x04", f"{file.name} is a zip file or a workbook. Unpack it, or save it as CSV."
        )
        if signature.startswith(SIGNATURES):
            yield from read_arrow(file, signature)
            return
        with file.text() as text:
            start = text.read(CHUNK).lstrip()
        if plain_name(PurePath(file.name)).endswith((".csv", ".tsv", ".txt")) and not start.startswith("{"):
            yield from read_table(file, columns)
        else:
            yield from read_json(file, start)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise UserError(f"{file.name} cannot be read ({first_line(error)}). Copy or save it again.") from error
