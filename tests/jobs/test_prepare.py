import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import fsspec.compression
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data import tokenise
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.hub_data import HubData
from pipeline.data.reading.presets import PRESETS
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import MAX_CHARACTERS, Record
from pipeline.data.reading.remote import shown
from pipeline.data.reading.sources import find_source
from pipeline.errors import UserError
from pipeline.target.spec import read_target
from tests import logged, runs, tiny
from tests.templates import save_text_target

PAIRS = [
    ('Two, or "three"?\n\nSay.', "Three; é"),
    ("What is 6 x 7?", "42"),
    ("null", "A line\nand another"),
    ("ünï", "[1, 2]"),
]
ROWS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
FLAT = [{"question": q, "answer": a} for q, a in PAIRS]
GIGABYTE = {unit: gzip.compress(unit * 2**20) * 2**10 for unit in (b"x", b" \n")}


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
    return save_text_target(tmp_path_factory.mktemp("target"), "llama3")


@pytest.fixture
def prepare(target, tmp_path):
    def run(data, *overrides):
        given = () if any(override.startswith("target.path") for override in overrides) else (f"target.path={target}",)
        folder = runs.job("prepare", tmp_path / "out", data, *given, f"data.cache_dir={tmp_path / 'cache'}", *overrides)
        return json.loads((folder / "summary.json").read_text())

    return run


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def expected(prepare, tmp_path):
    summary = prepare(save(tmp_path / "reference.jsonl", lines(ROWS)))
    assert (summary["kept"], summary["skipped"]) == (4, 0)
    assert summary["supervised_tokens"] == sum(len(a.encode()) + 1 - a.count(" a") for _, a in PAIRS)
    return summary


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_one_corpus_gives_one_fingerprint(name, prepare, expected, tmp_path):
    assert prepare(save(tmp_path / name, FORMS[name])) == expected


def as_cells(row):
    return {name: item if isinstance(item, str) else json.dumps(item) for name, item in row.items() if item is not None}


def test_one_conversation_gives_one_fingerprint_however_it_is_logged_and_saved(prepare, tmp_path):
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
    target = save_text_target(tmp_path / "target", "faithful")
    clean, *others = (prepare(path, f"target.path={target}") for path in saved)
    assert clean["kept"] == len(logs)
    assert others == [clean] * len(others)


def test_text_parts_are_joined_as_the_engine_that_will_serve_joins_them(prepare, tmp_path):
    def asking(name, content):
        return save(tmp_path / name, lines([{"messages": [{"role": "user", "content": content}, logged.REPLY]}]))

    parts = asking("parts.jsonl", [{"type": "text", "text": text} for text in "ab"])
    assert prepare(parts) == prepare(asking("sglang.jsonl", "a b"))
    for key in ("plan.serve_with", "target.engine"):
        assert prepare(parts, f"{key}=vllm") == prepare(asking("vllm.jsonl", "a\nb"))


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


def test_files_folders_and_globs_may_be_urls(prepare, expected, tmp_path):
    store = fsspec.filesystem("memory")
    files = {"train/2.jsonl": lines(ROWS[:2]).encode(), "train/10.parquet": columnar(pq.ParquetWriter, ROWS[2:])}
    for name, content in {**files, "test/0.jsonl": b"{}", "README.md": b"Not data."}.items():
        store.pipe(f"/{tmp_path.name}/{name}", content)
    for url in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/train/*", f"file://{tmp_path}/reference.jsonl"):
        assert prepare(f"'{url}'") == expected
    with pytest.raises(UserError, match=r"nowhere://a/b\.jsonl cannot be read \(Protocol not known"):
        find_source("nowhere://a/b.jsonl")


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


def test_a_target_needs_no_weights(prepare, expected, target, tmp_path):
    bare = shutil.copytree(target, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert prepare(tmp_path / "reference.jsonl", f"target.path={bare}") == expected


def test_shards_tokens_and_named_columns_give_it_too(prepare, expected, tmp_path):
    import datasets

    from pipeline.data.prepared import Prepared

    cached = Prepared(next(path for path in (tmp_path / "cache").iterdir() if path.is_dir()))
    tokens = [{"input_ids": cached[n][0].tolist(), "loss_mask": cached[n][1].astype(int).tolist()} for n in range(4)]
    assert prepare(save(tmp_path / "tokens.parquet", columnar(pq.ParquetWriter, tokens))) == expected

    for name, content in (
        ("2.jsonl", lines(ROWS[:1])),
        ("9.csv", table(FLAT[1:3])),
        ("10.parquet", columnar(pq.ParquetWriter, ROWS[3:])),
    ):
        save(tmp_path / "shards" / f"part-{name}", content)
    save(tmp_path / "shards" / "README.md", "Not data.")
    splits = {"test": datasets.Dataset.from_list(FLAT[:1]), "train": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    save(tmp_path / "saved" / "train" / "cache-0a.arrow", FORMS["stream.arrow"])
    for path in ("shards", "shards/part-*", "saved"):
        assert prepare(tmp_path / path) == expected

    odd = save(tmp_path / "odd.csv", ("Title\n" + table([{"Ask": q, "Say": a} for q, a in PAIRS])).encode("cp1252"))
    assert prepare(odd, "data.columns.prompt=Ask", "data.columns.response=Say", "data.encoding=cp1252") == expected


def test_a_hub_id_is_loaded_with_its_config_and_split(prepare, expected, hub, tmp_path, monkeypatch):
    """The stand-in names the commits. Their files come from a local repository, which the real `datasets` loads."""
    import datasets

    card = "---\nconfigs:\n- config_name: sums\n  data_files:\n  - {split: check, path: a.jsonl}\n---\n"
    save(tmp_path / "repository" / "README.md", card)
    save(tmp_path / "repository" / "a.jsonl", lines(ROWS))
    tagged = hub.publish("someone/maths", tmp_path / "repository", "v2")
    save(tmp_path / "repository" / "LICENSE", "MIT")
    main = hub.publish("someone/maths", tmp_path / "repository")
    load = datasets.load_dataset
    asked = []

    def load_local(name, *arguments, revision, streaming, **options):
        asked.append((name, revision, streaming))
        return load(str(tmp_path / "repository"), *arguments, streaming=streaming, **options, cache_dir=tmp_path / "hf")

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    assert prepare("someone/maths", "data.config=sums", "data.split=check", f"data.revision='{tagged}'") == expected
    assert prepare("someone/maths@v2:sums:check") == expected
    assert prepare("someone/maths:sums:check", "data.limit=3")["kept"] == 3
    assert asked == [("someone/maths", *how) for how in ((tagged, False), (tagged, False), (main, True))]
    with pytest.raises(UserError, match=r"Check the spelling, the config and the split"):
        prepare("someone/maths")
    assert find_source("gsm8k").hub == HubData("openai/gsm8k", "main", "test")
    assert all(find_source(name).hub for name in PRESETS)


def test_every_row_is_kept_or_skipped_with_its_reason_and_line(prepare, tmp_path, capsys):
    user, reply = ROWS[0]["messages"]
    rows = [
        ROWS[0],
        {"messages": [reply, user, reply]},
        {"messages": [user, {"role": "narrator", "content": "x"}]},
        {"messages": [user, reply, {"role": "tool", "content": "3"}, reply]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "x.png"}]}, reply]},
        {"question": "Hear this", "answer": "No", "audio": "x.wav"},
        {"question": "Alone?"},
        {"input_ids": [1, 9999], "loss_mask": [1, 1]},
        {"question": "x" * 200, "answer": "Too late"},
        {"question": "Long?", "answer": "[bold]y" * 40},
        7,
    ]
    data = save(tmp_path / "mixed.jsonl", lines(rows).encode() + b'{"broken\n{"question": "\xe9", "answer": "no"}\n')
    with pytest.raises(UserError, match=r"10 of the 13 records .* data\.max_skipped=0\.25"):
        prepare(data, "data.max_length=150")
    summary = prepare(data, "data.max_length=150", "data.max_skipped=1")
    assert (summary["kept"], summary["skipped"], summary["truncated"]) == (3, 10, 1)
    reasons = {
        int(row["where"].split()[-1]): row["reason"] for row in tiny.read_lines(tmp_path / "out" / "skipped.jsonl")
    }
    words = {2: "opens with the assistant", 3: "narrator", 5: "image", 6: "audio", 7: "regenerate", 8: "vocabulary"}
    words |= {9: "data.max_length", 11: "not an object", 12: "not valid JSON", 13: "UTF-8"}
    assert {line: word for line, word in words.items() if word in reasons.pop(line)} == words
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("mixed.jsonl line 3", "Sample lengths", "[[Three; é<stop>]]"))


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
def test_a_file_that_cannot_be_used_is_refused_by_name(name, content, message, prepare, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(save(tmp_path / name, content))


def test_the_cache_is_reused_until_something_that_it_depends_on_changes(prepare, expected, target, tmp_path):
    data = tmp_path / "reference.jsonl"

    def built():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("*/tokens.bin")}

    before = built()
    assert (prepare(data), built()) == (expected, before)
    next(iter(before)).write_bytes(b"cut short")
    assert prepare(data) == expected

    edited = shutil.copytree(target, tmp_path / "edited") / "chat_template.jinja"
    edited.write_text(edited.read_text().replace("Be brief.", "Be brief!"))
    changed = [
        prepare(data, f"target.path={edited.parent}"),
        prepare(data, "data.max_length=62"),
        prepare(save(data, lines(ROWS[1:]))),
    ]
    assert len({summary["fingerprint"] for summary in [expected, *changed]}) == len(built()) == 4


def test_workers_give_the_serial_result(prepare, tmp_path, monkeypatch):
    data = save(
        tmp_path / "many.json", json.dumps([{"question": f"{n}?" * 30, "answer": f"{n}."} for n in range(1200)])
    )
    serial = prepare(data, "data.workers=1")
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(tokenise, "BATCH_RECORDS", 50)
    assert prepare(data, "data.workers=2") == serial
    assert serial["kept"] == 1200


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
    next(tokenise.Tokeniser(read_target(str(target)), tokenise.TokenRules(100)).tokenise(records))
    assert len(list(records)) == 100 - tokenise.SERIAL_BATCHES


def test_the_preview_holds_what_is_trained_on_and_the_template_is_described(prepare, expected, tmp_path, capsys):
    data = save(tmp_path / "some.jsonl", lines([{"prompt": "Alone?"}, *ROWS]))
    prepare(data, "data.preview=2")
    preview = tiny.read_lines(tmp_path / "out" / "preview.jsonl")
    assert [sample["where"] for sample in preview] == [f"{data} line 2", f"{data} line 3"]
    assert preview[1]["text"].endswith("What is 6 x 7?<stop><open>assistant\n\n42<stop>")
    assert "A reply ends with <stop>." in capsys.readouterr().out

    prepare(data, "data.preview=9")
    assert prepare(shutil.copy(tmp_path / "out" / "preview.jsonl", tmp_path / "again.jsonl")) == expected
    assert not (tmp_path / "out" / "preview.jsonl").exists()
