"""One small corpus, and ways to save it."""

import csv
import io
import json

import pyarrow as pa

PAIRS = [
    ('Two, or "three"?\n\nSay.', "Three; é"),
    ("What is 6 x 7?", "42"),
    ("null", "A line\nand another"),
    ("ünï", "[1, 2]"),
]
ROWS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
FLAT = [{"question": q, "answer": a} for q, a in PAIRS]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def table(rows=FLAT, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def columnar(write, rows=ROWS):
    data = pa.Table.from_pylist(rows)
    sink = io.BytesIO()
    with write(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
