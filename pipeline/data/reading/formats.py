"""Read the records of one file, one at a time. The format is told from the content wherever that is possible."""

import lzma
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.reading.columns import Columns
from pipeline.data.reading.json_files import CHUNK, read_json
from pipeline.data.reading.records import Record, measured_record
from pipeline.data.reading.tables import read_table
from pipeline.data.reading.text_files import DataFile, plain_name
from pipeline.errors import UserError, first_line, require

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
PARQUET_BATCH = 64  # records


def read_file(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    file = DataFile(path, encoding)
    try:
        signature = file.start()
        require(signature[:4] != b"PK\x03\x04", f"{path} is a zip file or a workbook. Unpack it, or save it as CSV.")
        if signature.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            yield from _read_columnar(file, signature)
            return
        with file.text() as text:
            start = text.read(CHUNK).lstrip()
        if plain_name(path).endswith((".csv", ".tsv", ".txt")) and not start.startswith("{"):
            yield from read_table(file, columns)
        else:
            yield from read_json(file, start)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Copy or save it again.") from error


def _read_columnar(file: DataFile, signature: bytes) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with file.binary() as stream:
        try:
            if signature.startswith(PARQUET):
                # Without a buffer size, a whole row group is read at once.
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(PARQUET_BATCH)
            elif signature.startswith(ARROW_FILE):
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            slices = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
            for number, one in enumerate(slices, 1):
                yield measured_record(f"{file.path} row {number}", one.to_pylist()[0])
        except pyarrow.ArrowException as error:
            raise UserError(f"{file.path} is damaged ({first_line(error)}). Copy or save it again.") from error
