"""Going on from a checkpoint: with other actors, from the saved settings, and from earlier releases."""

import json
import shutil

import pytest
import torch

from jobs.launch import cli
from jobs.training.run import plan_run
from pipeline.data.chat import template as template_module
from pipeline.drafters import derive
from pipeline.errors import UserError
from tests import runs, tiny

RELEASED = tiny.ROOT / "tests" / "formats" / "1"
OPTIONS = ("train.checkpoint_every=3", "drafter=dspark", "drafter.markov_rank=8")


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *OPTIONS)


def stopped_copy(run, folder, last_step=6):
    shutil.copytree(run, folder)
    shutil.rmtree(folder / "checkpoints" / f"step-{last_step:08d}")
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.learning_rate=0.1", r"train\.learning_rate \(0\.002 then, 0\.1 now\)"),
        ("seed=1", "seed"),
        ("data.limit=30", r"data\.path"),
        ("drafter.proposals=4", r"drafter\.proposals"),
        ("schedule.stages.lk.eta=1", r"schedule\.stages\.lk\.eta"),
        ("cluster.dtype=bfloat16", r"cluster\.dtype"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused(change, named, unbroken, chats):
    saved = (unbroken / "config.yaml").read_text()
    with pytest.raises(UserError, match=f"{named}.* another output_dir.* train.init_from"):
        runs.job("train", unbroken, chats, *OPTIONS, change)
    assert (unbroken / "config.yaml").read_text() == saved


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_resuming_two_trainers_as_one_and_one_as_two(dtype, tolerance, cluster, chats, tmp_path):
    options = (f"cluster.dtype={dtype}", "train.checkpoint_every=2", "train.keep_checkpoints=3")
    whole = runs.job("train", tmp_path / "whole", chats, *options, "cluster.trainers=2")
    folder = shutil.copytree(whole, tmp_path / "resumed")
    expected = runs.final_weights(whole)
    early = runs.load_file(whole / "checkpoints/step-00000002/weights.safetensors")
    assert any((weight != weight.bfloat16()).any() for weight in expected.values())  # the fp32 masters are saved

    def distance(weights):
        return torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()

    for trainers, dropped in ((1, (4, 6)), (2, (6,))):
        for step in dropped:
            shutil.rmtree(folder / "checkpoints" / f"step-{step:08d}")
        runs.job("train", folder, chats, *options, f"cluster.trainers={trainers}")
        assert distance(runs.final_weights(folder)) < tolerance * distance(early)
        torch.testing.assert_close(runs.metrics(folder, "loss"), runs.metrics(whole, "loss"), rtol=tolerance, atol=0)
    assert runs.load_file(folder / "draft" / "model.safetensors")["final_norm.weight"].dtype == getattr(torch, dtype)


def test_an_earlier_releases_checkpoint_resumes_to_the_same_weights(cluster, tmp_path):
    stored = tiny.ROOT / "tests" / "formats" / "1"
    shutil.copytree(stored / "step-00000004", tmp_path / "checkpoints" / "step-00000004")
    runs.job("train", tmp_path, stored / "chats.jsonl")
    exports = [runs.load_file(folder / "draft" / "model.safetensors") for folder in (tmp_path, stored)]
    assert runs.metrics(tmp_path, "step") == [[5], [6]]
    torch.testing.assert_close(*exports, atol=1e-4, rtol=0)


def test_a_run_that_the_first_release_began_ends_with_its_losses_and_its_split(cluster, tmp_path, capsys):
    whole = RELEASED / "folders" / "train"
    folder = stopped_copy(whole, tmp_path / "run")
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
    assert "3 of the 3 prompts that this run holds out recur" in capsys.readouterr().err
    assert str(tiny.TARGET) in (folder / "draft" / "README.md").read_text()

    shutil.rmtree(folder / "checkpoints" / "step-00000006")  # and on from a checkpoint of today's format
    cli.run("train", [f"output_dir={folder}"])
    runs.assert_same_run(folder, whole, tolerance=1e-5)


def test_the_folder_alone_resumes_wherever_it_and_the_user_are(cluster, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(chats.parent)
    given = ("~schedule.stages.e2e_tv", "schedule.stages.ce={share:0.5,terms:{ce:1}}", "wandb.name=\\${a}", *OPTIONS)
    arguments = [
        one for one in runs.arguments("train", tmp_path / "whole", chats.name, *given) if "tv.share" not in one
    ]
    cli.run("train", arguments)
    assert runs.metrics(tmp_path / "whole", "stage")[-1] == ["ce"]
    assert runs.settings(*arguments) == runs.settings(
        f"output_dir={tmp_path / 'whole'}", f"data.path={chats.name}", f"target.path={tiny.TARGET}"
    )

    monkeypatch.chdir(tmp_path)
    folder = stopped_copy(tmp_path / "whole", tmp_path / "moved")
    cli.run("train", ["output_dir=moved"])
    assert "Resuming from step 3 of 6" in capsys.readouterr().out
    runs.assert_same_run(folder, tmp_path / "whole")
    assert runs.settings("output_dir=moved").wandb.name == "${a}"


def test_given_keys_and_groups_go_on_top_of_the_saved_settings(unbroken, capsys):
    on_top = runs.settings(f"output_dir={unbroken}", "cluster=node8", "train.keep_checkpoints=7", "schedule=ce")
    assert (on_top.cluster.trainers, on_top.train.keep_checkpoints, list(on_top.schedule.stages)) == (4, 7, ["ce"])
    assert (on_top.train.learning_rate, on_top.cluster.threads, on_top.drafter.kind) == (0.002, 1, "dspark")
    cli.run("train", [f"output_dir={unbroken}", "--cfg", "job"])
    assert "markov_rank: 8" in capsys.readouterr().out


def test_a_new_run_takes_nothing_over_from_one_that_got_nowhere(unbroken, chats, tmp_path):
    shutil.copy(unbroken / "config.yaml", tmp_path)
    assert runs.settings(f"output_dir={tmp_path}").drafter.kind == "dspark"
    assert runs.settings(f"output_dir={tmp_path}", f"data.path={chats}").drafter.kind is None


def test_a_log_that_was_cut_short_is_noticed(unbroken, tmp_path, capsys):
    folder = stopped_copy(unbroken, tmp_path / "run")
    first, *_ = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text(first + '{"step": 2, "sta')
    cli.run("train", [f"output_dir={folder}"])
    assert "lacks 2 of the first 3 steps, from step 2 on" in capsys.readouterr().err
    assert runs.metrics(folder, "step") == [[1], [4], [5], [6]]
    assert "of which the log holds 4" in (folder / "report.html").read_text()


@pytest.mark.parametrize("edit", [{"step": 5}, {"skipped_steps": 9}, {"dtype": "half"}, {"drafter_kind": "dfly"}])
def test_an_edited_state_is_noticed_in_either_format(edit, unbroken, tmp_path, capsys):
    for name, run in (("old", RELEASED / "folders" / "train"), ("new", unbroken)):
        file = shutil.copytree(run, tmp_path / name) / "checkpoints" / "step-00000006" / "state.json"
        stored = json.loads(file.read_text())
        stored["state"].update(edit)
        file.write_text(json.dumps(stored))
        runs.job("export", tmp_path / f"{name}-export", None, f"checkpoint={tmp_path / name}")
        assert "state.json has changed since it was written" in capsys.readouterr().err
        assert "after step 3" in (tmp_path / f"{name}-export" / "README.md").read_text()


def test_a_moved_target_is_named_where_it_is_now(cluster, chats, tmp_path, capsys):
    old = shutil.copytree(tiny.TARGET, tmp_path / "old-place")
    run = runs.job("train", tmp_path / "run", chats, f"target.path={old}", "train.steps=1")
    new = old.rename(tmp_path / "new-place")
    with pytest.raises(UserError, match=r"no folder .*old-place"):
        cli.run("train", [f"output_dir={run}"])
    with pytest.raises(UserError, match=r"trained for .*old-place, which is not there"):
        cli.run("eval", [f"draft={run / 'draft'}", f"output_dir={tmp_path / 'eval'}"])
    cli.run("export", [f"checkpoint={run}", f"output_dir={tmp_path / 'export'}"])
    assert "no longer in" in capsys.readouterr().err

    runs.job("export", tmp_path / "export", None, f"checkpoint={run}", f"target.path={new}")
    cli.run("train", [f"output_dir={run}", f"target.path={new}"])
    texts = [file.read_text() for file in (tmp_path / "export/README.md", run / "draft/README.md", run / "report.html")]
    for text in (*texts, capsys.readouterr().out):
        assert f"--model-path {new} " in text
        assert "old-place" not in text

    (new / "config.json").write_text((new / "config.json").read_text().replace("50000", "60000"))
    with pytest.raises(UserError, match="weights or config differ"):
        runs.job("export", tmp_path / "export", None, f"checkpoint={run}", f"target.path={new}")


def test_a_released_run_whose_masks_are_now_corrected_goes_on_and_says_so_once(cluster, tmp_path, capsys):
    """The release trained on replies of weight 0, so these records gave it the same tokens as its own."""
    records = tiny.read_lines(RELEASED / "chats.jsonl")
    for record in records[:5]:
        record["messages"][-1]["weight"] = 0
    data = tiny.write_lines(tmp_path / "weighted.jsonl", records)
    folder = tmp_path / "run"
    shutil.copytree(RELEASED / "step-00000004", folder / "checkpoints" / "step-00000004")
    for expected in (1, 0):
        runs.job("train", folder, data, "train.steps=null")
        assert capsys.readouterr().err.count("corrects") == expected
        assert runs.summary(folder)["steps"] == 6
    with pytest.raises(UserError, match=r"data\.path"):
        runs.job("train", folder, data, "train.steps=null", "data.limit=10")


def test_a_run_keeps_the_date_that_its_template_writes(cluster, chats, tmp_path, monkeypatch):
    target = shutil.copytree(tiny.TARGET, tmp_path / "target")
    template = target / "chat_template.jinja"
    template.write_text("w{{ strftime_now('%-d') }} " + template.read_text())
    options = (f"target.path={target}", "train.checkpoint_every=3")
    monkeypatch.setattr(template_module, "today", lambda: "2026-05-07")
    whole = runs.job("train", tmp_path / "whole", chats, *options)
    monkeypatch.setattr(template_module, "today", lambda: "2026-05-08")
    runs.assert_same_run(runs.job("train", stopped_copy(whole, tmp_path / "resumed"), chats, *options), whole)
    new = plan_run(runs.settings(*runs.arguments("train", tmp_path / "new", chats, *options)))
    assert new.plan.micro_batches(0)[0].input_ids[0] == 8


def test_a_run_keeps_the_sizes_that_were_derived_when_it_began(unbroken, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(derive, "_width", lambda target: 200)
    runs.assert_same_run(runs.job("train", stopped_copy(unbroken, tmp_path / "run"), chats, *OPTIONS), unbroken)


def test_files_of_the_second_formats_are_gone_on_with(cluster, tmp_path, capsys):
    stored = RELEASED.parent / "2"
    shutil.copytree(stored / "step-00000004", tmp_path / "run" / "checkpoints" / "step-00000004")
    run = runs.job("train", tmp_path / "run", RELEASED / "chats.jsonl", "drafter.layers=1")
    expected = [[step["loss"]] for step in tiny.read_lines(stored / "metrics.jsonl")[4:]]
    torch.testing.assert_close(runs.metrics(run, "loss"), expected, atol=1e-5, rtol=1e-5)

    shutil.copy(stored / "journal.jsonl", tmp_path / ".journal.jsonl")
    runs.job("regenerate", tmp_path, RELEASED / "chats.jsonl", "data.limit=4")
    assert "Resuming: 3 of 4" in capsys.readouterr().out


def test_a_run_that_a_released_recipe_began_keeps_that_recipe_and_a_new_run_gets_todays(unbroken, tmp_path):
    shutil.copytree(RELEASED / "step-00000004", tmp_path / "checkpoints" / "step-00000004")
    old = runs.settings("experiment=demo", f"output_dir={tmp_path}", "train.epochs=5")
    assert (old.drafter.layers, old.drafter.intermediate_size, old.train.anchors, old.train.epochs) == (1, None, 16, 5)
    assert (old.train.rate_schedule, old.train.head_coverage, old.train.narrow_correction) == ("cosine", None, False)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\ndefaults: [demo]\nseed: 3")
    mine = runs.settings("--config-dir", str(tmp_path), "experiment=mine", f"output_dir={tmp_path}")
    assert (mine.drafter.layers, mine.data.limit) == (1, 180)
    new = runs.settings("experiment=demo", f"output_dir={unbroken}")
    assert (new.drafter.layers, new.train.rate_schedule) == (2, "stages")
