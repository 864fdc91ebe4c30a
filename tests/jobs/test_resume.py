"""Going on from a checkpoint: with other actors, from the saved settings, and from the run's record."""

import json
import shutil

import pytest
import torch

from jobs.config import loading
from jobs.config.values import default_values
from jobs.launch import cli
from jobs.training import checkpointer
from pipeline.drafters import derive
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoints
from tests import runs, tiny

RELEASED = tiny.ROOT / "tests" / "formats" / "1"
OPTIONS = ("train.checkpoint_every=3", "drafter=dspark", "drafter.markov_rank=8")


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *OPTIONS)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.learning_rate=0.1", r"train\.learning_rate \(0\.002 then, 0\.1 now\)"),
        ("seed=1", "seed"),
        ("data.limit=30", r"data\.limit"),
        ("experiment=demo", r"train\.epochs"),
        ("~schedule.stages.lk.terms.lk_hybrid schedule.stages.lk.terms.ce=1", r"schedule\.stages\.lk\.terms"),
        (f"train.init_from={tiny.GOLDEN / 'drafts' / 'dflash'}", r"train\.init_from"),
        ("drafter.proposals=4", r"drafter\.proposals"),
        ("schedule.stages.lk.eta=1", r"schedule\.stages\.lk\.eta"),
        ("cluster.dtype=bfloat16", r"cluster\.dtype"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused(change, named, unbroken, chats):
    saved = (unbroken / "config.yaml").read_text()
    with pytest.raises(UserError, match=f"{named}.* another output_dir.* train.init_from"):
        runs.job("train", unbroken, chats, *OPTIONS, *change.split())
    assert (unbroken / "config.yaml").read_text() == saved


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_resuming_two_trainers_as_one_and_one_as_two(dtype, tolerance, cluster, chats, tmp_path):
    options = (f"cluster.dtype={dtype}", "train.checkpoint_every=2", "train.keep_checkpoints=3")
    options += ("train.quick_start=true",)  # which has several groups of parameters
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
    folder = runs.stopped_copy(tmp_path / "whole", tmp_path / "moved")
    cli.run("train", ["output_dir=moved"])
    assert "Resuming from step 3 of 6" in capsys.readouterr().out
    runs.assert_same_run(folder, tmp_path / "whole")
    assert runs.settings("output_dir=moved").wandb.name == "${a}"


@pytest.mark.parametrize(("stall", "writing", "seconds"), [(0.1, 1, 60), (2, 10, 200), (1, 60, 240), (30, 900, 600)])
def test_the_interval_follows_from_what_a_checkpoint_costs(stall, writing, seconds):
    assert checkpointer.interval(stall, writing) == seconds


def test_checkpoints_by_the_clock_resume_and_leave_scores_best_and_pruning_alone(cluster, chats, tmp_path, monkeypatch):
    options = ("train.steps=9", "train.checkpoint_every=3", "eval.prompts=1", "eval.every=6", "decode.max_new_tokens=4")
    plain = runs.job("train", tmp_path / "plain", chats, *options)
    timed = tmp_path / "timed"
    collect = checkpointer.Checkpointer.collect
    on_disk = []

    def collect_and_look(self, trainers, wait):
        collect(self, trainers, wait=True)
        on_disk.append(self.checkpoints.steps())
        if len(on_disk) == 8:
            shutil.copytree(timed, tmp_path / "killed", symlinks=True)

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "LONGEST_SECONDS", 0)
        patch.setattr(checkpointer.Checkpointer, "collect", collect_and_look)
        runs.job("train", timed, chats, *options)
    assert on_disk == [[1], [2], [3], [3, 4], [3, 5], [3, 6], [3, 6, 7], [3, 6, 8], [6, 9]]
    assert Checkpoints(plain / "checkpoints").steps() == [6, 9]
    for folder in (timed, runs.job("train", tmp_path / "killed", chats, *options)):
        runs.assert_same_run(folder, plain)
        assert (folder / "eval/history.jsonl").read_text() == (plain / "eval/history.jsonl").read_text()
        assert (folder / "checkpoints/best").readlink() == (plain / "checkpoints/best").readlink()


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
    folder = runs.stopped_copy(unbroken, tmp_path / "run")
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


def test_a_run_keeps_the_date_that_its_template_writes(cluster, chats, tmp_path, monkeypatch):
    target = shutil.copytree(tiny.TARGET, tmp_path / "target")
    template = target / "chat_template.jinja"
    template.write_text("w{{ strftime_now('%-d') }} " + template.read_text())
    options = (f"target.path={target}", "train.checkpoint_every=3")
    monkeypatch.setattr("jobs.training.checks.today", lambda: "2026-05-07")
    whole = runs.job("train", tmp_path / "whole", chats, *options)
    monkeypatch.setattr("jobs.training.checks.today", lambda: "2026-05-08")
    runs.assert_same_run(runs.job("train", runs.stopped_copy(whole, tmp_path / "resumed"), chats, *options), whole)
    new = runs.opened_run(*runs.arguments("train", tmp_path / "new", chats, *options))
    assert new.sampler.feeds(0)[0].batch.input_ids[0] == 8


def test_a_run_resumes_after_it_is_moved_its_data_is_deleted_and_the_defaults_and_its_recipe_change(
    cluster, chats, tmp_path, monkeypatch, capsys
):
    recipe = tmp_path / "experiment" / "mine.yaml"
    recipe.parent.mkdir()
    recipe.write_text("# @package _global_\ntrain: {epochs: 1, anchors: 5}\ndata: {limit: 24}\ndrafter: {layers: 1}")
    data = shutil.copy(chats, tmp_path / "chats.jsonl")
    command = [
        *(f"--config-dir={tmp_path}", "experiment=mine", f"target.path={tiny.TARGET}", f"data.path={data}"),
        *(f"data.cache_dir={tmp_path / 'cache'}", "train.checkpoint_every=3", "wandb.mode=disabled", "eval.prompts=1"),
        *("decode.max_new_tokens=4", "cluster.threads=1"),
    ]
    whole = tmp_path / "whole"
    cli.run("train", [*command, f"output_dir={whole}"])
    folder = runs.stopped_copy(whole, tmp_path / "moved")
    (folder / "config.yaml").unlink()  # so that only the record can say what the defaults were

    data.unlink()
    shutil.rmtree(tmp_path / "cache")
    recipe.write_text("# @package _global_\ntrain: {epochs: 2, clip: 0.1}\ndata: {limit: 9}\ndrafter: {kind: dspark}")
    changed = {"seed": 7, "schedule": {"stages": {"ce": {"share": 1, "terms": {"ce": 1}}}}}
    monkeypatch.setattr(loading, "default_values", lambda command: {**default_values(command), **changed})
    monkeypatch.setattr(derive, "_width", lambda target: 200)
    monkeypatch.setattr("jobs.resolving.drafter.DEFAULT_PROPOSALS", 2)
    capsys.readouterr()
    cli.run("train", [*command, f"output_dir={folder}"])
    assert "keeps the settings that it began with: seed (0 then, 7 now)" in capsys.readouterr().err
    runs.assert_same_run(folder, whole)
    assert runs.summary(folder)["accept_length"] == runs.summary(whole)["accept_length"]

    shutil.rmtree(folder / "checkpoints" / "step-00000006")
    cli.run("train", [f"output_dir={folder}", "cluster.trainers=2"])
    runs.assert_same_run(folder, whole, tolerance=1e-4)


def test_what_is_given_again_must_agree_with_the_record(unbroken, chats, tmp_path):
    folder = runs.stopped_copy(unbroken, tmp_path / "run")
    moved = shutil.copy(chats, tmp_path / "moved.jsonl")
    same = (f"output_dir={folder}", f"data.path={moved}", "drafter.layers=2", "drafter.taps=[1,2,3]")
    assert runs.opened_run(*same).checkpoint.state.step == 3
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "mine.yaml").write_text("# @package _global_\nrate: 0.002\ntrain: {learning_rate: '${rate}'}")
    with pytest.raises(UserError, match=r"train\.learning_rate"):
        runs.opened_run(*same, f"--config-dir={tmp_path}", "+site=mine", "rate=0.5")
    tiny.write_lines(moved, tiny.chat_records(40, seed=1))
    with pytest.raises(UserError, match=r"data\.path \(its tokens and masks\)"):
        runs.opened_run(*same)


@pytest.mark.parametrize("name", ["record.json", "data-0/tokens.bin"])
def test_a_damaged_record_is_made_again(name, unbroken, tmp_path):
    folder = runs.stopped_copy(unbroken, tmp_path / "run")
    file = folder / ".record" / name
    file.write_bytes(file.read_bytes().replace(b"\x01", b"\x02").replace(b"0.002", b"0.003"))
    ours, theirs = (runs.opened_run(f"output_dir={run}") for run in (folder, unbroken))
    assert (ours.job.identity, ours.record.settings) == (theirs.job.identity, theirs.record.settings)
    assert (folder / ".record/data-0/tokens.bin").read_bytes() == (unbroken / ".record/data-0/tokens.bin").read_bytes()
