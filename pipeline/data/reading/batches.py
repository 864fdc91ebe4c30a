"""A batch API keeps requests and results in separate files. Join them by `custom_id`."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from pipeline.data.reading.columns import MESSAGE_COLUMNS, PROMPT_COLUMNS
from pipeline.data.reading.records import Record

# A record with one of these is whole by itself.
DATA_COLUMNS = {*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "request", "input", "input_ids", "text"}
NO_REQUEST = (
    "is a batch result whose request is missing; give the file of requests too, as data.path=[REQUESTS,RESULTS]"
)
NO_RESULT = "is a batch request whose result is missing"
AMBIGUOUS = "has a custom_id that recurs; give each batch a folder of its own, and list the folders in data.path"


def side_of(record: Record) -> Literal["request", "result"] | None:
    value = record.value
    if not isinstance(value, dict) or value.get("custom_id") is None:
        return None
    present = {name for name, item in value.items() if item is not None}
    is_request = bool(present & {"body", "params"})
    is_result = bool(present & {"response", "result", "error"})
    if is_request == is_result or present & DATA_COLUMNS:
        return None
    return "request" if is_request else "result"


def joined(records: Iterator[Record]) -> Iterator[Record]:
    """Pass other records on, and then give the requests in their order, each with its result."""
    # Results come in any order and may outgrow memory. An empty name gives a database in a temporary file.
    with closing(sqlite3.connect("")) as store:
        store.execute("CREATE TABLE records (side, id, place, text)")
        store.execute("CREATE INDEX by_id ON records (side, id)")
        for record in records:
            side = side_of(record)
            if side is None:
                yield record
            else:
                values = (side, *map(json.dumps, (record.value["custom_id"], record.where, record.value)))
                store.execute("INSERT INTO records VALUES (?, ?, ?, ?)", values)

        def find(side: str, key: str) -> list[str]:
            query = "SELECT text FROM records WHERE side = ? AND id = ? LIMIT 2"
            return [text for (text,) in store.execute(query, (side, key))]

        has_results = store.execute("SELECT 1 FROM records WHERE side = 'result'").fetchone() is not None
        for side, key, place, text in store.execute("SELECT * FROM records ORDER BY rowid"):
            where = json.loads(place)
            requests = find("request", key)
            results = find("result", key)
            if side == "result":
                if not requests:
                    yield Record(where, problem=NO_REQUEST)
            elif has_results and not results:
                yield Record(where, problem=NO_RESULT)
            elif results and len(requests) + len(results) > 2:
                yield Record(where, problem=AMBIGUOUS)
            else:
                result = results[0] if results else "{}"
                given = {name: item for name, item in json.loads(result).items() if item is not None}
                yield Record(where, {**json.loads(text), **given}, characters=len(text) + len(result))
