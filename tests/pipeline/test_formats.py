"""Reading data files of every format. tests/jobs/test_prepare.py has the command."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import fsspec.compression
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data import tokenise
from pipeline.data.prepared import TOTALS, prepare
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.presets import PRESETS
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import MAX_CHARACTERS, Record
from pipeline.data.reading.remote import shown
from pipeline.data.reading.sources import find_source
from pipeline.errors import UserError
from pipeline.target.spec import read_target
from tests import logged
from tests.data_files import FLAT, PAIRS, ROWS, columnar, lines, save, table
from tests.templates import save_text_target

GIGABYTE = {unit: gzip.compress(unit * 2**20) * 2**10 for unit in (b"x", b" \n")}


def zstd(text):
    with fsspec.compression.compr["zstd"](packed := io.BytesIO(), mode="wb") as file:
        file.write(text.encode())
    return packed.getvalue()


def alpaca(question, answer):
    instruction, _, rest = question.partition("\n\n")
    return {"instruction": instruction, "input": rest, "output": answer}


FORMS = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.json": lines(ROWS),
    "lists.jsonl": lines(row["messages"] for row in ROWS),
    "windows.JSONL": ("\r\n" + lines(ROWS, "\r\n\r\n")).encode("utf-8-sig"),
    "utf16.jsonl": lines(ROWS).encode("utf-16"),
    "utf16be.json": json.dumps(ROWS).encode("utf-16-be"),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "packed.jsonl.xz": lzma.compress(lines(ROWS).encode("utf-16")),
    "packed.tsv.bz2": bz2.compress(table(delimiter="\t").encode()),
    "packed.jsonl.zst": zstd(lines(ROWS[:2])) + zstd(lines(ROWS[2:])),
    "misnamed.jsonl": gzip.compress(lines(ROWS).encode()),
    "unpacked.jsonl.gz": lines(ROWS),
    "pandas.json": json.dumps([{**row, "score": float("nan"), "id": 2**70} for row in ROWS])[:-1] + ",\n]",
    "data.parquet": columnar(pq.ParquetWriter),
    "file.arrow": columnar(pa.ipc.new_file),
    "stream.arrow": columnar(pa.ipc.new_stream, FLAT),
    "plain.csv": table(),
    "excel.csv": (
        "Sums, and more\r\n\r\n" + table(delimiter=";").replace("question;answer", "Question; ANSWER") + ";\r\n"
    ).encode("utf-8-sig"),
    "pasted.csv": "```csv\n" + table(quoting=csv.QUOTE_ALL).replace('","', '", "') + "```\n",
    "lists.csv": table(
        [{"prompt": json.dumps(r["messages"][:1]), "completion": json.dumps(r["messages"][1:])} for r in ROWS]
    ),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table([{"messages": json.dumps(row["messages"])} for row in ROWS]).encode()),
    "sharegpt.jsonl": lines(
        {"Conversations": [{"From": "Human", "value": q}, {"from": "GPT", "VALUE": a}]} for q, a in PAIRS
    ),
    "parts.jsonl": lines(
        {"messages": [{**m, "content": [{"type": "text", "text": t} for t in [m["content"]]]} for m in row["messages"]]}
        for row in ROWS
    ),
    "alpaca.json": json.dumps([alpaca(*pair) for pair in PAIRS]),
    "pairs.jsonl": lines({"id": 1, "prompt": q, "response": int(a) if a.isdigit() else a} for q, a in PAIRS),
    "completions.jsonl": lines({"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in ROWS),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return read_target(str(save_text_target(tmp_path_factory.mktemp("target"), "llama3")))


def prepared(path, target, folder):
    tokeniser = tokenise.Tokeniser(target, tokenise.TokenRules(target.max_position_embeddings))
    (samples,) = prepare([find_source(str(path))], tokeniser, folder / "cache")
    samples.tally.check(path.name, max_skipped=0)
    return {"kept": samples.tally.kept, **{name: samples.summary[name] for name in (*TOTALS, "fingerprint")}}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_one_corpus_gives_one_fingerprint(name, target, tmp_path):
    expected = prepared(save(tmp_path / "reference.jsonl", lines(ROWS)), target, tmp_path)
    assert expected["kept"] == len(ROWS)
    assert prepared(save(tmp_path / name, FORMS[name]), target, tmp_path) == expected


def as_cells(row):
    return {name: item if isinstance(item, str) else json.dumps(item) for name, item in row.items() if item is not None}


def test_one_conversation_gives_one_fingerprint_however_it_is_logged_and_saved(tmp_path):
    logs = list(logged.LOGS.values())
    for number, row in enumerate(logs):
        save(tmp_path / "tables" / f"{number}.csv", table([as_cells(row)], delimiter=";").encode("utf-8-sig"))
        for shape in (row, as_cells(row)):  # Arrow cannot hold a text and a list under one key
            with suppress(pa.ArrowException):
                save(tmp_path / "columns" / f"{number}.parquet", columnar(pq.ParquetWriter, [shape]))
                break
    saved = [
        save(tmp_path / "clean.jsonl", lines([logged.CLEAN] * len(logs))),
        save(tmp_path / "logs.jsonl.gz", gzip.compress(lines(logs, "\r\n").encode("utf-16"))),
        save(tmp_path / "logs.json", json.dumps({"data": logs}, indent=2)),
        save(tmp_path / "server.log", "".join(f"[2026-01-02 03:04:05] {lines([row])}" for row in logs)),
        tmp_path / "tables",
        tmp_path / "columns",
    ]
    target = read_target(str(save_text_target(tmp_path / "target", "faithful")))
    clean, *others = (prepared(path, target, tmp_path) for path in saved)
    assert clean["kept"] == len(logs)
    assert others == [clean] * len(others)


@pytest.mark.parametrize(
    "given", [[{"id": 7, "owner": None}], [{"id": 7}, {"to": {"a": 1}}, {"to": {"b": [{"c": 1}, {"d": 2}]}}]]
)
def test_nulls_are_dropped_only_where_arrow_added_them(given, tmp_path):
    tools = [[{"type": "function", "function": {"name": "f", "parameters": value}}] for value in given]
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": value}]} for value in given]
    rows = [{"messages": [logged.HISTORY[1], call], "tools": own} for call, own in zip(calls, tools, strict=True)]
    for name, content in (("a.jsonl", lines(rows)), ("a.parquet", columnar(pq.ParquetWriter, rows))):
        records = find_source(str(save(tmp_path / name, content))).records(Columns())
        chats = [recognise(record, Columns()) for record in records]
        assert [chat.tools for chat in chats] == tools
        assert [chat.messages[1]["tool_calls"][0]["function"]["arguments"] for chat in chats] == given


def test_a_source_reads_the_bytes_that_its_fingerprint_covers(tmp_path):
    log = save(tmp_path / "log.jsonl", lines(ROWS[:2]))
    source = find_source(str(log))
    before = source.fingerprint()
    with log.open("a") as file:
        file.write(lines(ROWS[2:]))
    assert [record.value for record in source.records(Columns())] == ROWS[:2]
    assert source.fingerprint() == before != find_source(str(log)).fingerprint()
    save(log, lines(ROWS[::-1]))
    with pytest.raises(UserError, match="was rewritten while it was being read"):
        list(source.records(Columns()))


def test_a_urls_password_and_signature_are_in_no_name_and_no_message(tmp_path):
    save(tmp_path / "rows.jsonl", lines(ROWS))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        source = find_source(f"http://me:hush@{host}/rows.jsonl?signature=hush")
        records = list(source.records(Columns()))
        with pytest.raises(UserError, match="404") as refusal:
            find_source(f"http://me:hush@{host}/absent.jsonl?signature=hush")
        server.shutdown()
    assert [record.value for record in records] == ROWS
    assert (source.name, records[0].where) == ("rows", f"http://{host}/rows.jsonl line 1")
    assert "hush" not in f"{refusal.value}{source}"
    assert shown("sftp://me:h/u@sh@host/a.jsonl") == "sftp://host/a.jsonl"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jsonl", "\n", "has no records"),
        (
            "two.jsonl",
            lines([{"prompt": "a", "question": "b", "answer": "c"}]),
            "line 1 has both prompt and question. Set data.columns.prompt",
        ),
        (
            "two.csv",
            "problem,solution,answer\na,b,c\n",
            "line 2 has both answer and solution. Set data.columns.response",
        ),
        ("odd.jsonl", lines([{"a": "b", "c": "d"}]), "columns (a, c); set data.columns.messages"),
        ("cut.json", json.dumps(ROWS, indent=1)[:-30], "is not valid JSON"),
        ("open.json", json.dumps(ROWS)[:-1], "is not valid JSON"),
        ("quote.csv", 'question,answer\n"a,b\nc,d\n', "line 2 is not valid CSV"),
        ("cut.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-20], "cannot be read"),
        ("cut.jsonl.zst", zstd(lines(ROWS))[:-20], "cannot be read"),
        ("wide.parquet", columnar(pq.ParquetWriter, [{"text": "x" * MAX_CHARACTERS}]), "8,388,608 bytes a record"),
        ("same.parquet", columnar(pq.ParquetWriter, [{"text": "x" * MAX_CHARACTERS}] * 2), "row 1 is longer than"),
        ("first.jsonl.gz", gzip.compress(b'{"id": "') + GIGABYTE[b"x"], "line 1 is longer than the limit"),
        ("wrapped.json.gz", gzip.compress(b'{"data": [{}, "') + GIGABYTE[b"x"], "item 2 is longer than the limit"),
        ("blank.jsonl.gz", GIGABYTE[b" \n"], "limit of 1,048,576 blank characters"),
        ("blank.json.gz", gzip.compress(b"[") + GIGABYTE[b" \n"], "limit of 1,048,576 blank characters"),
        ("cut.parquet", columnar(pq.ParquetWriter)[:-20], "is damaged"),
        ("deep.jsonl", '{"a":' * 70 + "1" + "}" * 70, "limit of 64 levels"),
        ("deeper.json", "[" * 100_000, "limit of 64 levels"),
        ("huge.jsonl.gz", gzip.compress(b"{" + b" x" * MAX_CHARACTERS), "line 1 is longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and re.fullmatch(r"[\w.]+", value) else "",
)
def test_a_file_that_cannot_be_used_is_refused_by_name(name, content, message, target, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        prepared(save(tmp_path / name, content), target, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "row"),
    [
        (
            "cell.csv",
            'id,prompt\n1,"A table:\n| Input | Output |"\n',
            {"id": "1", "prompt": "A table:\n| Input | Output |"},
        ),
        ("named.csv", 'ask,say\nq,"A\nSolution\nB"\n', {"ask": "q", "say": "A\nSolution\nB"}),
        ("bare.tsv", 'prompt\tanswer\n"Hi" in French?\tSalut\n', {"prompt": '"Hi" in French?', "answer": "Salut"}),
    ],
)
def test_a_tables_cells_are_not_taken_for_its_structure(name, content, row, tmp_path):
    records = find_source(str(save(tmp_path / name, content))).records(Columns(prompt="ask"))
    assert [record.value for record in records] == [row]


def test_presets_ask_as_the_papers_do():
    asked = PRESETS["gsm8k"].ask({"question": "6 x 7?", "answer": "42"})["question"]
    assert asked == "6 x 7?\nPlease reason step by step, and put your final answer within \\boxed{}."
    assert PRESETS["humaneval"].ask({"prompt": "def f():"})["prompt"].endswith("tests:\n```python\ndef f():\n```")
    assert PRESETS["alpaca"].ask({"instruction": "Add.", "input": "1 2"}) == {"instruction": "Add.\n\nInput:\n1 2"}
    assert PRESETS["mt_bench"].ask({"prompt": ["One", "Two"]}) == {"prompt": ["One", "Two"]}


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (1, "utf-16")])
def test_a_document_may_be_longer_than_a_record(indent, encoding, tmp_path):
    records = [{"text": f"é{number}" + "x" * 2**20} for number in range(9)]
    text = json.dumps({"about": {"data": 1}, "data": records}, indent=indent, ensure_ascii=False)
    source = find_source(str(save(tmp_path / "all.json", text.encode(encoding))))
    assert [record.value for record in source.records(Columns())] == records


@pytest.mark.parametrize(
    ("key", "end", "message"),
    [("data", -9, "is not valid JSON"), ("messages", None, "line 1 is longer"), ("other", None, "line 1 is longer")],
)
def test_a_long_document_that_is_cut_or_wraps_no_records_is_refused(key, end, message, tmp_path):
    text = json.dumps({key: [{"text": "x" * 2**20}] * 9})[:end]
    with pytest.raises(UserError, match=message):
        list(find_source(str(save(tmp_path / "all.json", text))).records(Columns()))


def test_long_records_are_read_only_a_little_ahead(target, monkeypatch):
    monkeypatch.setattr(tokenise, "BATCH_CHARACTERS", 1000)
    records = (Record("here", FLAT[0], characters=1000) for _ in range(100))
    next(tokenise.Tokeniser(target, tokenise.TokenRules(100)).tokenise(records))
    assert len(list(records)) == 100 - tokenise.SERIAL_BATCHES
