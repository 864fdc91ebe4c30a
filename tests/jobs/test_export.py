"""An export says truly where its drafter comes from, replaces only its own run's, and leaks nothing."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from jobs.exporting import hub as uploading
from jobs.exporting.writing import check_replaceable
from jobs.inputs.origin import origin_of
from jobs.launch import cli
from jobs.reporting.card import sealed
from pipeline.errors import UserError
from pipeline.hub import ModelFiles
from pipeline.serving.folder import read_drafter, replacing_drafter, write_drafter
from pipeline.target.spec import read_target
from pipeline.training.checkpoint import Checkpoints
from tests import runs, tiny
from tests.families import save_lora

FORMATS = tiny.ROOT / "tests" / "formats"
BUILT = FORMATS / "2" / "folders" / "built"  # whose accepted length is 1.08
RECORDED = FORMATS / "3"
HERE = f"target.path={tiny.TARGET}"
TRAINED_FOR = "which the drafter was trained for"


def export(folder, *overrides):
    cli.run("export", [f"output_dir={folder}", *overrides])
    return folder


def evaluate(folder, drafter, *overrides):
    prompts = tiny.write_lines(folder.with_suffix(".jsonl"), [{"prompt": "w1 w2"}])
    brief = ("decode.max_new_tokens=4", "decode.baseline=false", "decode.timed_prompts=0", "cluster.threads=1")
    cli.run("eval", [f"output_dir={folder}", f"draft={drafter}", f"data.path={prompts}", *brief, *overrides])
    return folder


def card(folder):
    return (folder / "README.md").read_text()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def released_run(folder, target):
    shutil.copytree(BUILT, folder)
    config = folder / "draft" / "config.json"
    config.write_text(config.read_text().replace("/tmp/release2/target", str(target)))
    return folder


@pytest.mark.parametrize("released", [True, False])
def test_a_target_that_was_replaced_under_its_name_is_refused(released, model, tmp_path, capsys):
    drafter = released_run(tmp_path / "run", model) / "draft"
    if not released:
        drafter = export(tmp_path / "today", f"draft={drafter}")
        (drafter / "README.md").unlink()
    export(tmp_path / "before", f"draft={drafter}")
    assert TRAINED_FOR in capsys.readouterr().out
    tiny.retrained(model)
    for command in ("eval", "export"):
        with pytest.raises(UserError, match="model has changed since the drafter was made"):
            cli.run(command, [f"draft={drafter}", f"output_dir={tmp_path / command}"])
    assert TRAINED_FOR not in capsys.readouterr().out


def test_another_target_may_be_chosen_but_nothing_vouches_for_it(model, tmp_path, capsys):
    assert "1.08" in card(export(tmp_path / "own", f"draft={BUILT}", f"target.path={model}"))
    other = (f"draft={BUILT}", f"target.path={tiny.retrained(model)}")
    first = export(tmp_path / "first", *other)
    again = export(tmp_path / "again", f"draft={first}")
    said = capsys.readouterr()
    assert TRAINED_FOR not in said.out
    assert said.err.count("was trained for another target") == 2
    for text in map(card, (first, again)):
        assert "1.08" not in text
        assert "was trained for another target" in text
        assert "after step 6" in text
        assert "train.anchors: 20" in text
    with pytest.raises(UserError, match="rows of the target's head"):
        export(tmp_path / "small", *other, "export.draft_vocabulary=12")
    assert "works only with this target" in card(export(tmp_path / "back", f"draft={again}", HERE))


def test_a_drafter_keeps_its_commit_after_main_has_moved(hub, model, tmp_path):
    commit = hub.publish("someone/tiny", model)
    drafter = export(tmp_path / "first", f"checkpoint={RECORDED}", "target.path=someone/tiny")
    newer = hub.publish("someone/tiny", tiny.retrained(model))
    for given in ("target.path=null", "target.path=someone/tiny"):
        assert f"--revision {commit}" in card(export(tmp_path / "second", f"draft={drafter}", given))
    text = card(export(tmp_path / "second", f"draft={drafter}", "target.revision=main"))
    assert f"--revision {newer}" in text
    assert "was trained for another target" in text


def test_a_drafter_that_names_no_target_is_not_tried_on_some_other(tmp_path):
    with pytest.raises(UserError, match=r"does not name its target\. Set target\.path"):
        export(tmp_path, f"draft={tiny.GOLDEN / 'drafts' / 'dflash'}")


def test_an_adapters_run_outlives_the_cache_and_keeps_its_template_options(
    cluster, hub, model, chats, tmp_path, monkeypatch, capsys
):
    template = model / "chat_template.jinja"
    template.write_text("{{ preface }} {% if brisk %}w7 {% endif %}" + template.read_text())
    adapter = tmp_path / "lora"
    save_lora(adapter, model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"preface": "'w31 w32'", "brisk": "true", "effort": "high", "api_key": "hush1234"}
    given = [f"data.template_options.{name}={value}" for name, value in options.items()]
    run = runs.job("train", tmp_path / "run", chats, f"target.path={adapter}", "train.steps=1", *given)
    fingerprint = read_target(str(adapter)).fingerprint
    shutil.rmtree(tmp_path / "cache")

    drafter = run / "draft"
    served = Path(card(drafter).partition("--model-path ")[2].split()[0])
    assert read_target(str(served)).fingerprint == fingerprint
    assert f"this target:\n\n    {adapter}\n" in card(drafter)
    assert str(tmp_path / "cache") not in card(drafter) + (drafter / "config.json").read_text()
    again = export(tmp_path / "again", f"checkpoint={run}", "export.push_to=me/drafter")
    assert f"--model-path {again / served.name} " in card(again)
    assert (again / "config.json").read_text() == (drafter / "config.json").read_text()

    uploaded = hub.repositories["me/drafter"]["files"]
    assert uploaded.keys() == {"README.md", "config.json", "model.safetensors"}
    assert b'brisk: true\n    effort: "high"\n    api_key: (withheld)\n    preface: (withheld)' in uploaded["README.md"]
    assert not any(str(tmp_path).encode() in text for text in uploaded.values())
    assert not any(b"hush1234" in text or b"w31" in text for text in uploaded.values())
    for name, text in contents(again).items():
        assert b"hush1234" not in text
        assert (b"w31" in text) == ((again / name).stat().st_mode & 0o077 == 0), name

    moved = again.rename(tmp_path / "moved")
    (row,) = tiny.read_lines(evaluate(tmp_path / "eval", moved) / "generations.jsonl")
    assert row["input_ids"][:3] == [31, 32, 7]
    assert runs.summary(tmp_path / "eval")["target"] == str(adapter)

    sources = (f"checkpoint={run}", f"draft={drafter}")
    weights = adapter / "adapter_model.safetensors"
    save_file({name: 3 * tensor for name, tensor in load_file(weights).items()}, weights)
    for source in sources:
        with pytest.raises(UserError, match="weights or config differ"):
            export(tmp_path / "stale", source)
    weights.write_text("damaged")
    with pytest.raises(UserError, match="cannot be merged"):
        export(tmp_path / "stale", sources[0])

    shutil.rmtree(adapter)
    for number, source in enumerate(sources):
        kept = export(tmp_path / str(number), source)
        assert f"merged model in {served} is used instead" in capsys.readouterr().out
        assert f"--model-path {kept / served.name} " in card(kept)
        assert read_target(str(kept / served.name)).fingerprint == fingerprint


def test_a_merge_is_readable_is_made_again_and_fails_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    adapter = tmp_path / "lora"
    save_lora(adapter)
    with pytest.raises(UserError, match=r"could not be written .* Free some disk"), runs.writes_fail_past(20_000):
        read_target(str(adapter))
    assert [path for path in (tmp_path / "cache").glob("*/merged/*") if path.is_dir()] == []

    target = read_target(str(adapter))
    weights = target.folder() / "model.safetensors"
    assert weights.stat().st_mode == (adapter / "adapter_config.json").stat().st_mode
    for damage in (weights.unlink, lambda: os.truncate(weights, 9000)):
        damage()
        assert read_target(str(adapter)).fingerprint == target.fingerprint

    config = adapter / "adapter_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "r": 2}))
    with pytest.raises(UserError, match=r"cannot be merged .* size mismatch"):
        read_target(str(adapter))


def test_only_the_same_runs_drafter_is_replaced_in_a_folder_or_on_the_hub(hub, tmp_path):
    push = "export.push_to=me/drafter"
    folder = export(tmp_path / "out", f"checkpoint={BUILT}/checkpoints/step-00000003", HERE, push)
    export(folder, f"draft={BUILT}", HERE, push)
    before = contents(folder), dict(hub.repositories["me/drafter"]["files"])
    assert b"after step 6" in before[1]["README.md"]
    for other in (f"checkpoint={RECORDED}", f"draft={tiny.GOLDEN / 'drafts' / 'dflash'}"):
        with pytest.raises(UserError, match="out holds another drafter"):
            export(folder, other, HERE)
        with pytest.raises(UserError, match="me/drafter holds another drafter"):
            export(tmp_path / "elsewhere", other, HERE, push)
    with pytest.raises(UserError, match="me/drafter holds another drafter"):
        runs.opened_run(*runs.arguments("train", tmp_path / "run", BUILT / "data.jsonl", push))
    assert (contents(folder), hub.repositories["me/drafter"]["files"]) == before

    for _ in range(2):
        export(tmp_path / "theirs", f"draft={tiny.GOLDEN / 'drafts' / 'dflash'}", HERE)
    with pytest.raises(UserError, match="holds another drafter"):
        export(tmp_path / "theirs", f"draft={tiny.GOLDEN / 'drafts' / 'dspark'}", HERE)


def test_equal_weights_are_the_same_drafter_and_an_equal_id_alone_is_not(hub, tmp_path):
    folder = tmp_path / "out"
    shutil.copytree(BUILT / "draft", folder)
    (folder / "README.md").write_text(sealed(card(folder).partition("## Recipe")[0]))  # as `export draft=` once wrote
    hub.repositories["me/drafter"] = {"private": True, "files": contents(folder)}
    export(folder, f"draft={BUILT}", HERE, "export.push_to=me/drafter")
    assert b"after step 6" in hub.repositories["me/drafter"]["files"]["README.md"]

    origin = origin_of(ModelFiles(str(folder)))
    other = tiny.golden_drafter("dflash")
    check_replaceable(folder, replace(origin, step=3), other)
    with pytest.raises(UserError, match="holds another drafter"):
        check_replaceable(folder, replace(origin, recipe={**origin.recipe, "seed": 5}), other)


@pytest.mark.parametrize("has_links", [True, False])
def test_at_every_moment_a_folder_has_the_old_drafter_or_the_new(has_links, tmp_path, monkeypatch):
    """A copy of the folder, taken before each rename, is what a kill would leave."""
    old, new = (tiny.golden_drafter(name) for name in ("dflash", "dspark"))
    folder = tmp_path / "draft"
    write_drafter(folder, old, torch.float32)
    (folder / "model.safetensors").chmod(0o640)
    left = []
    rename = os.replace

    def copy_and_rename(*names):
        left.append(shutil.copytree(folder, tmp_path / str(len(left)), symlinks=True))
        rename(*names)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", copy_and_rename)
        if not has_links:
            for name in ("symlink", "link"):
                patched.setattr(os, name, Mock(side_effect=OSError(errno.ENOSYS, "Not implemented")))
        write_drafter(folder, new, torch.float32)
    for one in () if has_links else left:  # nothing loads, until the next writer has completed it
        assert not (one / "config.json").exists()
        with pytest.raises(KeyboardInterrupt), replacing_drafter(one):
            raise KeyboardInterrupt
    kinds = [read_drafter(str(one), tiny.spec()).config.kind for one in (*left, folder)]
    assert kinds == sorted(kinds)
    assert set(kinds[:-1]) == ({"dflash", "dspark"} if has_links else {"dspark"})
    for one in left:
        write_drafter(one, new, torch.float32)
        assert (sorted(os.listdir(one)), contents(one)) == (["config.json", "model.safetensors"], contents(folder))
        assert (one / "model.safetensors").lstat().st_mode & 0o777 == 0o640


def test_the_best_checkpoint_is_kept_and_exported_where_there_are_no_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", Mock(side_effect=OSError(errno.ENOSYS, "Not implemented")))
    checkpoints = Checkpoints(shutil.copytree(BUILT / "checkpoints", tmp_path / "all", ignore=lambda *_: ["best"]))
    checkpoints.mark_best(3)
    checkpoints.prune(6, keep=1)
    assert "after step 3" in card(export(tmp_path / "out", f"checkpoint={checkpoints.root}/best", HERE))


@pytest.mark.parametrize(
    ("part", "answer", "message"),
    [
        ("whoami", None, r"timed out\)\. Check that"),
        ("/api/models/", None, r"timed out\)\. Check that"),
        ("/commit/", None, r"timed out\)\. Check that"),
        ("whoami", (500, "Out of order"), r"HTTP 500: Out of order\)\. Run the same command again later"),
        ("/commit/", (403, "Read only"), r"HTTP 403: Read only\)\. To upload, set HF_TOKEN"),
    ],
)
def test_an_upload_that_fails_gives_the_hubs_reason(part, answer, message, hub, tmp_path, monkeypatch):
    if answer is None:
        monkeypatch.setattr(uploading, "UPLOAD_SECONDS" if part == "/commit/" else "ANSWER_SECONDS", 1)
    hub.broken[part] = answer
    with pytest.raises(UserError, match=message):
        export(tmp_path, f"checkpoint={RECORDED}", HERE, "export.push_to=me/drafter")


def edit_card(folder):
    (folder / "README.md").write_text(card(folder) + "My notes.\n")


@pytest.mark.parametrize("way", ["in place", "moved", "from its folder"])
def test_an_edited_card_is_the_one_that_goes_up(way, hub, model, tmp_path):
    folder = export(tmp_path / "it's -->", f"checkpoint={RECORDED}", f"target.path={model}")
    edit_card(folder)
    source = f"draft={folder}" if way == "from its folder" else f"checkpoint={RECORDED}"
    if way == "moved":
        folder.rename(tmp_path / "new")
    out = folder if way == "in place" else tmp_path / "new"
    export(out, source, HERE, "export.push_to=me/drafter", "export.license=mit")
    uploaded = ModelCard(hub.repositories["me/drafter"]["files"]["README.md"].decode())
    assert (uploaded.text.endswith("My notes.\n"), uploaded.data.license) == (True, "mit")
    assert "--model-path YOUR_TARGET " in uploaded.text
    assert "--speculative-draft-model-path me/drafter" in uploaded.text
    assert str(tmp_path) not in uploaded.text


@pytest.mark.parametrize("released", [True, False])
def test_an_edited_card_goes_up_only_with_the_weights_that_it_was_written_for(released, hub, tmp_path):
    folder = tmp_path / "out"
    if released:
        shutil.copytree(BUILT / "draft", folder)
    else:
        export(folder, f"checkpoint={BUILT}", HERE)
    edit_card(folder)
    push = (HERE, "export.push_to=me/drafter")
    with pytest.raises(UserError, match="was written for other weights"):
        export(folder, f"checkpoint={BUILT}/checkpoints/step-00000003", *push)
    assert hub.repositories == {}
    export(folder, f"checkpoint={BUILT}", *push)
    uploaded = hub.repositories["me/drafter"]["files"]["README.md"].decode()
    assert ("My notes." in uploaded, "1.08" in uploaded, "/tmp/" in uploaded) == (True, True, False)


def test_the_card_counts_skipped_records_and_owns_to_a_missing_check_without_quoting(hub, tmp_path):
    run = shutil.copytree(BUILT, tmp_path / "run")
    assert "start-up check" not in card(export(tmp_path / "out", f"checkpoint={run}", HERE))
    data = {"kept": 200, "skipped": 60, "skipped_by_reason": {"has the role 'private words'": 60}}
    (run / "summary.json").write_text(json.dumps({**runs.summary(run), "data": data, "start_up_check": "No check."}))
    text = card(export(tmp_path / "out", f"checkpoint={run}", HERE, "export.push_to=me/drafter"))
    assert all(part in text for part in ("1.08", "200 usable records, and 60 skipped", "no full start-up check"))
    assert "private words" not in text
    for number, copy in enumerate((tmp_path / "out", "me/drafter")):
        assert "no full start-up check" in card(export(tmp_path / str(number), f"draft={copy}", HERE))


@pytest.mark.parametrize("run", [RECORDED, BUILT], ids=["recorded", "released"])
def test_a_smaller_vocabulary_is_counted_in_a_run_that_has_moved(run, tmp_path):
    """Neither lies where it was trained, and the first has nothing of its data but its record."""
    small = export(tmp_path, f"checkpoint={run}", HERE, "export.draft_vocabulary=12")
    kept = {row + int(offset) for row, offset in enumerate(load_file(small / "model.safetensors")["d2t"])}
    assert len(kept) == 12
    assert kept != {*range(11), 46}  # which it would be with nothing counted
