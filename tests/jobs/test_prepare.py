import json
import shutil

import fsspec.compression
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data import tokenise
from pipeline.data.reading.hub_data import HubData
from pipeline.data.reading.presets import PRESETS
from pipeline.data.reading.sources import find_source
from pipeline.errors import UserError
from tests import logged, runs, tiny
from tests.data_files import FLAT, PAIRS, ROWS, columnar, lines, save, table
from tests.templates import save_text_target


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


@pytest.fixture
def expected(prepare, tmp_path):
    summary = prepare(save(tmp_path / "reference.jsonl", lines(ROWS)))
    assert (summary["kept"], summary["skipped"]) == (4, 0)
    assert summary["supervised_tokens"] == sum(len(a.encode()) + 1 - a.count(" a") for _, a in PAIRS)
    return summary


def test_text_parts_are_joined_as_the_engine_that_will_serve_joins_them(prepare, tmp_path):
    def asking(name, content):
        return save(tmp_path / name, lines([{"messages": [{"role": "user", "content": content}, logged.REPLY]}]))

    parts = asking("parts.jsonl", [{"type": "text", "text": text} for text in "ab"])
    assert prepare(parts) == prepare(asking("sglang.jsonl", "a b"))
    for key in ("plan.serve_with", "target.engine"):
        assert prepare(parts, f"{key}=vllm") == prepare(asking("vllm.jsonl", "a\nb"))


def test_files_folders_and_globs_may_be_urls(prepare, expected, tmp_path):
    store = fsspec.filesystem("memory")
    files = {"train/2.jsonl": lines(ROWS[:2]).encode(), "train/10.parquet": columnar(pq.ParquetWriter, ROWS[2:])}
    for name, content in {**files, "test/0.jsonl": b"{}", "README.md": b"Not data."}.items():
        store.pipe(f"/{tmp_path.name}/{name}", content)
    for url in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/train/*", f"file://{tmp_path}/reference.jsonl"):
        assert prepare(f"'{url}'") == expected
    with pytest.raises(UserError, match=r"nowhere://a/b\.jsonl cannot be read \(Protocol not known"):
        find_source("nowhere://a/b.jsonl")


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
    save(tmp_path / "saved" / "train" / "cache-0a.arrow", columnar(pa.ipc.new_stream, FLAT))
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
