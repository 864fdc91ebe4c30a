"""Records from Parquet and Arrow."""

from collections.abc import Iterator
from typing import IO, Any

from pipeline.data.reading.records import MAX_CHARACTERS, Record, measured_record
from pipeline.data.reading.text_files import DataFile
from pipeline.errors import UserError, first_line, require

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
SIGNATURES = (PARQUET, ARROW_FILE, ARROW_STREAM)
PARQUET_BATCH = 2  # records, of which each may turn out to be too long


def read_arrow(file: DataFile, signature: bytes) -> Iterator[Record]:
    import pyarrow

    with file.binary() as stream:
        try:
            if signature.startswith(PARQUET):
                batches = _parquet_batches(stream, file.name)
            elif signature.startswith(ARROW_FILE):
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            slices = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
            for number, one in enumerate(slices, 1):
                yield measured_record(f"{file.name} row {number}", as_written(one.to_pylist()[0], one.schema))
        except pyarrow.ArrowException as error:
            raise UserError(f"{file.name} is damaged ({first_line(error)}). Copy or save it again.") from error


def _parquet_batches(stream: IO[bytes], name: str) -> Iterator[Any]:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once.
    parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        require(
            group.total_byte_size <= MAX_CHARACTERS * max(1, group.num_rows),
            f"{name} has rows that are longer than the limit of {MAX_CHARACTERS:,} bytes a record. Save shorter ones.",
        )
    return parquet.iter_batches(PARQUET_BATCH)


def as_written(row: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Drop the nulls that Arrow has added, by giving every object the keys of all the others in its column."""
    kinds = {field.name: field.type for field in schema or ()}
    return {name: _without_added_nulls(value, kinds.get(name)) for name, value in row.items()}


def _without_added_nulls(value: Any, kind: Any) -> Any:
    """`kind` is the value's type in Arrow, or None if that is not known."""
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_added_nulls(item, getattr(kind, "value_type", None)) for item in value]
    if not isinstance(value, dict) or (kind is not None and not kind.num_fields):
        return value
    kinds = {field.name: field.type for field in kind or ()}
    # A key that is null in every row was written so, unless this object lacks others and so is of another shape.
    is_whole = all(str(kinds.get(key)) == "null" for key, item in value.items() if item is None)
    written = value if is_whole else {key: item for key, item in value.items() if item is not None}
    return {key: _without_added_nulls(item, kinds.get(key)) for key, item in written.items()}
