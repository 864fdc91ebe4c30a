"""Work that a release began is finished by today's code, from files that the release itself wrote."""

import json
import shutil

import pytest
import torch

from jobs import regenerate
from jobs.launch import cli
from jobs.migrations.journals import upgrade_journal
from pipeline.data.chat.template import ChatFormat
from pipeline.data.journal import Journal, line_for
from pipeline.errors import UserError
from pipeline.masking import are_stored_as
from tests import runs, tiny

RELEASED = tiny.ROOT / "tests" / "formats" / "1"
SECOND = tiny.ROOT / "tests" / "formats" / "2" / "folders"
HERE = f"target.path={tiny.TARGET}"  # the releases had it elsewhere


def test_an_earlier_releases_checkpoint_resumes_to_the_same_weights(cluster, tmp_path):
    stored = tiny.ROOT / "tests" / "formats" / "1"
    shutil.copytree(stored / "step-00000004", tmp_path / "checkpoints" / "step-00000004")
    runs.job("train", tmp_path, stored / "chats.jsonl")
    exports = [runs.load_file(folder / "draft" / "model.safetensors") for folder in (tmp_path, stored)]
    assert runs.metrics(tmp_path, "step") == [[5], [6]]
    torch.testing.assert_close(*exports, atol=1e-4, rtol=0)


def test_a_run_that_the_first_release_began_ends_with_its_losses_and_its_split(cluster, tmp_path, capsys):
    whole = RELEASED / "folders" / "train"
    folder = runs.stopped_copy(whole, tmp_path / "run")
    data = tmp_path / "data"  # that release read all of a folder, whatever its files were called
    data.mkdir()
    records = tiny.read_lines(RELEASED / "twice.jsonl")
    tiny.write_lines(data / "test.jsonl", records[:30])
    tiny.write_lines(data / "train.jsonl", records[30:])
    began_with = (
        *(f"target.path={tiny.TARGET}", f"data.path={data}", "decode.max_new_tokens=8", "wandb.mode=disabled"),
        *("train.steps=6", "train.checkpoint_every=2", "drafter=dflash", "drafter.layers=1", "drafter.proposals=3"),
        *("eval.prompts=3", "cluster.threads=1"),
    )
    cli.run("train", [f"output_dir={folder}", *began_with])
    runs.assert_same_run(folder, whole, tolerance=1e-5)
    prompts = [[one["input_ids"] for one in tiny.read_lines(run / "eval/generations.jsonl")] for run in (folder, whole)]
    assert prompts[0] == prompts[1]
    assert "was trained on 3 of these prompts" in capsys.readouterr().out
    assert str(tiny.TARGET) in (folder / "draft" / "README.md").read_text()

    shutil.rmtree(folder / "checkpoints" / "step-00000006")  # and on from a checkpoint of today's format
    cli.run("train", [f"output_dir={folder}"])
    runs.assert_same_run(folder, whole, tolerance=1e-5)


def test_a_released_run_whose_masks_are_now_corrected_goes_on_at_the_users_word(cluster, tmp_path, capsys):
    """The release trained on replies of weight 0, so these records gave it the same tokens as its own."""
    records = tiny.read_lines(RELEASED / "chats.jsonl")
    for record in records[:5]:
        record["messages"][-1]["weight"] = 0
    data = tiny.write_lines(tmp_path / "weighted.jsonl", records)
    folder = tmp_path / "run"
    shutil.copytree(RELEASED / "step-00000004", folder / "checkpoints" / "step-00000004")
    given = ("train.steps=null", f"data.cache_dir={tmp_path / 'cache'}")
    with pytest.raises(UserError, match=r"gives other tokens.*train\.accept_changed_data=true"):
        runs.job("train", folder, data, *given)
    for word, expected in ((["train.accept_changed_data=true"], 1), ([], 0)):
        runs.job("train", folder, data, *given, *word)
        assert capsys.readouterr().err.count("gives other tokens") == expected
        assert runs.summary(folder)["steps"] == 6
    with pytest.raises(UserError, match=r"data\.limit"):
        runs.job("train", folder, data, "train.steps=null", "data.limit=10")


def test_files_of_the_second_formats_are_gone_on_with(cluster, tmp_path, capsys):
    stored = RELEASED.parent / "2"
    shutil.copytree(stored / "step-00000004", tmp_path / "run" / "checkpoints" / "step-00000004")
    run = runs.job("train", tmp_path / "run", RELEASED / "chats.jsonl", "drafter.layers=1")
    expected = [[step["loss"]] for step in tiny.read_lines(stored / "metrics.jsonl")[4:]]
    torch.testing.assert_close(runs.metrics(run, "loss"), expected, atol=1e-5, rtol=1e-5)

    shutil.copy(stored / "journal.jsonl", tmp_path / ".journal.jsonl")
    runs.job("regenerate", tmp_path, RELEASED / "chats.jsonl", "data.limit=4")
    assert "Resuming: 3 of 4" in capsys.readouterr().out


def test_a_run_that_the_second_release_began_ends_with_its_losses_though_its_recipe_has_changed(cluster, tmp_path):
    folder = runs.stopped_copy(SECOND / "train", tmp_path / "run")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "new.yaml").write_text("# @package _global_\ndata: {limit: 9}\ntrain: {anchors: 3}")
    data = shutil.copy(RELEASED / "twice.jsonl", tmp_path / "chats.jsonl")
    given = [f"output_dir={folder}", HERE, f"data.path={data}"]
    for change, named in (
        ("train.anchors=3", r"train\.anchors \(20 then, 3 now\)"),
        ("train.epochs=50", r"train\.steps \(6 then"),
        ("drafter=dspark", r"drafter\.kind \(dfly then"),
        ("schedule=ce", r"schedule\.stages"),
        ("train.init_from=/gone", r"train\.init_from \(None then"),
    ):
        with pytest.raises(UserError, match=named):
            runs.opened_run(*given, change)
    assert not (folder / ".record").exists()
    cli.run("train", [*given, f"--config-dir={tmp_path}", "experiment=new"])
    runs.assert_same_run(folder, SECOND / "train", tolerance=1e-5)
    assert runs.summary(folder)["accept_length"] == runs.summary(SECOND / "train")["accept_length"]

    written = (folder / ".record" / "record.json").stat().st_mtime_ns
    data.unlink()
    assert runs.opened_run(*given).job.identity.steps == 6
    assert (folder / ".record" / "record.json").stat().st_mtime_ns == written


def test_a_released_run_whose_data_is_gone_or_other_finds_its_tokens_in_the_cache(tmp_path):
    folder = runs.stopped_copy(SECOND / "train", tmp_path / "run")
    given = (f"output_dir={folder}", HERE, f"data.path={tmp_path / 'gone.jsonl'}")
    with pytest.raises(UserError, match="no file or folder"):
        runs.opened_run(*given, f"data.cache_dir={tmp_path}")
    cache = shutil.copytree(SECOND / "prepared", tmp_path / "cache")
    for data in ("gone.jsonl", tiny.write_lines(tmp_path / "unrelated.jsonl", tiny.chat_records(9, seed=5))):
        shutil.rmtree(folder / ".record", ignore_errors=True)
        run = runs.opened_run(*given[:2], f"data.path={tmp_path / data}", f"data.cache_dir={cache}")
        tokens = [[sum(feed.tokens for feed in run.sampler.feeds(step))] for step in range(6)]
        assert tokens == runs.metrics(SECOND / "train", "tokens")


@pytest.mark.parametrize("answers", [7, 12], ids=["answering", "training"])
def test_a_build_that_the_second_release_began_asks_for_no_answer_again(answers, cluster, tmp_path, monkeypatch):
    folder = runs.stopped_copy(SECOND / "built", tmp_path / "run")
    if answers < 12:
        journal = folder / ".journal.jsonl"
        journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[: 1 + answers]))
        shutil.rmtree(folder / "checkpoints")
    asked = []
    answer_all = regenerate.answer_all
    monkeypatch.setattr(regenerate, "answer_all", lambda *given: asked.append(given[2]) or answer_all(*given))
    prompts = SECOND / "prompts.jsonl"
    cli.run("build", [f"output_dir={folder}", HERE, f"data.path={prompts}"])
    assert sum(asked) == 12 - answers
    assert (folder / "data.jsonl").read_bytes() == (SECOND / "built" / "data.jsonl").read_bytes()
    runs.assert_same_run(folder, SECOND / "built", tolerance=1e-5)


def test_a_checkpoint_of_format_3_goes_on_from_its_record_alone(cluster, tmp_path):
    stored = RELEASED.parent / "3"
    folder = shutil.copytree(stored, tmp_path / "run")
    cli.run("train", [f"output_dir={folder}", HERE, "eval.prompts=0", "wandb.mode=disabled", "cluster.threads=1"])
    torch.testing.assert_close(runs.metrics(folder, "loss"), runs.metrics(stored, "loss"), atol=1e-5, rtol=1e-5)


def test_the_first_releases_journal_keeps_its_answers_and_their_length(cluster, tmp_path, capsys):
    folder = shutil.copytree(RELEASED / "folders" / "regenerate", tmp_path / "run")
    before = tiny.read_lines(folder / "data.jsonl")
    given = [f"output_dir={folder}", HERE, f"data.path={RELEASED / 'twice.jsonl'}", "cluster.threads=1"]
    cli.run("regenerate", [*given, "data.limit=5"])
    after = tiny.read_lines(folder / "data.jsonl")
    assert f"Resuming: {len(before)} of 5" in capsys.readouterr().out
    assert after[: len(before)] == before
    assert max(len(record["messages"][-1]["token_ids"]) for record in after) == 8


def test_an_earlier_journal_loses_the_secret_of_its_template_options(tmp_path):
    header = (SECOND / "built" / ".journal.jsonl").read_bytes().splitlines(keepends=True)[0]
    text = json.dumps({"template_options": json.dumps({"api_key": "hunter22", "n": 1}), "truncated": False}) + "\n"
    (journal := tmp_path / "journal").write_bytes(header + line_for(b"key", text.encode()))
    upgrade_journal(journal, tiny.spec(), ChatFormat(tiny.spec()))
    stored = json.loads(Journal(journal, {})["key"]["template_options"])
    assert are_stored_as({"api_key": "hunter22", "n": 1}, stored)
    assert "hunter22" not in journal.read_text()


def test_a_record_holds_out_the_very_samples_whose_prompts_it_measures_on(tmp_path):
    folder = shutil.copytree(RELEASED.parent / "3", tmp_path / "run")
    run = runs.opened_run(f"output_dir={folder}", HERE, f"data.path={RELEASED / 'twice.jsonl'}")
    assert (len(run.prompts.requests), run.prompts.trained_on) == (1, 0)  # it is in the data twice
