"""Hydra's habits work."""

import re
import subprocess
import sys
from copy import deepcopy
from unittest.mock import Mock

import pytest
from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

import blockdraft
from jobs.config.arguments import read_arguments
from jobs.config.merging import Written, merge
from jobs.config.reference import entries
from jobs.config.saving import save_config
from jobs.launch import cli
from jobs.launch.commands import COMMANDS
from jobs.launch.running import invocations_of
from jobs.migrations.cards import target_on_card
from pipeline.errors import UserError
from tests import runs, tiny
from tests.wandb_files import wandb_parts


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def jobs_of(*arguments):
    return invocations_of("train", read_arguments(arguments))


def test_a_sweep_gives_each_job_its_folder_and_leaves_nothing_else(cluster, chats, tmp_path, capsys):
    tracked = ("wandb.mode=offline", "wandb.tags=[mine]", "eval.prompts=2")
    runs.job("train", "sweep", chats, "-m", "train.learning_rate=0.001,0.004", *tracked)
    folders = [tmp_path / "sweep" / number for number in "01"]
    assert [max(runs.metrics(folder, "learning_rate")) for folder in folders] == [[0.001], [0.004]]
    assert len({(folder / "draft" / "model.safetensors").read_bytes() for folder in folders}) == 2
    assert sorted(tmp_path.glob("*/*")) == folders
    assert runs.settings("output_dir=sweep/1").train.learning_rate == 0.004

    table = capsys.readouterr().out.partition("The sweep's runs")[2]
    groups = set()
    for folder, rate in zip(folders, ("0.001", "0.004"), strict=True):
        summary = runs.summary(folder)
        assert re.search(rf"{folder.name} +{rate} +done +{summary['deploy']} +{summary['accept_length']:.2f}", table)
        run = next(record.run for record in wandb_parts(folder)[0] if record.HasField("run"))
        assert list(run.tags) == ["mine", f"train.learning_rate={rate}"]
        groups.add(run.run_group)
    assert [group[:6] for group in groups] == ["sweep-"]


def test_a_sweep_runs_over_groups_and_paths_and_is_checked_whole_before_it_starts():
    found = jobs_of("drafter=dflash,dspark", "--multirun", "data.path=a b.jsonl,[c,d]", "decode.regex=x{1,2}")
    chosen = [(job.settings.drafter.kind, job.settings.data.path) for job in found]
    assert chosen == [(kind, path) for kind in ("dflash", "dspark") for path in ("a b.jsonl", ["c", "d"])]
    assert {job.settings.decode.regex for job in found} == {"x{1,2}"}
    with pytest.raises(UserError, match=r"train\.steps is 0"):
        cli.run("train", ["-m", "train.steps=5,0", "target.path=/not/reached"])


def test_a_failed_job_does_not_end_the_sweep(chats, tmp_path, capsys):
    with pytest.raises(UserError, match=r"no file or folder missing\.jsonl"):
        runs.job("prepare", "sweep", f"missing.jsonl,{chats}", "-m")
    assert runs.summary(tmp_path / "sweep" / "1")["kept"] == 40
    assert "overrides" not in capsys.readouterr().err


def test_recipes_groups_and_variables_of_the_users_own(tmp_path):
    recipe = "defaults: [{override /drafter: dspark}, _self_]\nrate: 0.5\ntrain: {learning_rate: '${rate}'}"
    write(tmp_path / "conf/experiment/mine.yaml", f"# @package _global_\n{recipe}")
    write(tmp_path / "conf/site/lab.yaml", "# @package _global_\ncluster: {trainers: 3}")
    write(tmp_path / "conf/config.yaml", "belongs_to: another program")
    for experiment in ("experiment=mine", "+experiment=mine"):
        settings = runs.settings("--config-dir", "conf", experiment, "+site=lab", "rate=0.25")
        assert (settings.drafter.kind, settings.train.learning_rate, settings.cluster.trainers) == ("dspark", 0.25, 3)

    write(tmp_path / "conf/whole.yaml", "defaults: [config, _self_]\nseed: 4")
    write(tmp_path / "conf/bare.yaml", "seed: 5")
    for name, seed in (("whole", 4), ("bare", 5)):
        settings = runs.settings("-cd", "conf", "-cn", name, "train.steps=2")
        assert (settings.seed, settings.train.steps, list(settings.schedule.stages)) == (seed, 2, ["lk", "e2e_tv"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 3}", "# @package _global_"),
        ("# @package _global_\ntrian: {steps: 3}", "Did you mean train?"),
        ("# @package _global_\ntrain: {stpes: 3}", "Did you mean train.steps?"),
        ("# @package _global_\ntrain: [", "mine.yaml"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, message, tmp_path):
    write(tmp_path / "experiment/mine.yaml", text)
    with pytest.raises(UserError) as error:
        runs.settings("--config-dir=.", "experiment=mine")
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_plus_adds_and_sets():
    (job,) = jobs_of("+target.options.a=1", "+train.anchors=3", "++seed=${size}", "+size=7", "+note=hello")
    assert (job.settings.target.options, job.settings.train.anchors, job.settings.seed) == ({"a": 1}, 3, 7)
    assert job.warnings == ["note is not a setting, and no setting refers to it."]


@pytest.mark.parametrize("group", [[], ["schedule=lk"]])
@pytest.mark.parametrize("again", ["schedule.stages.lk.terms.ce=1", "schedule.stages.lk.terms={ce:1}"])
def test_a_key_that_is_deleted_and_given_again_has_only_the_new_value(group, again):
    assert runs.settings(*group, "~schedule.stages.lk.terms", again).schedule.stages["lk"].terms == {"ce": 1}
    with pytest.raises(UserError, match=r"no setting schedule\.stages\.kl"):
        runs.settings(*group, "~schedule.stages.kl")


def test_interpolated_paths_and_hydras_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HERE", "/data")
    swept = jobs_of("-m", "data.path=${oc.env:HERE}/a,${oc.env:ELSEWHERE,/b}")
    assert [job.settings.data.path for job in swept] == ["/data/a", "/b"]
    for own in ([], ["output_dir=${hydra:runtime.output_dir}"]):
        assert runs.invocation("hydra.run.dir=o/${hydra.job.name}-${seed}", *own).folder == tmp_path / "o/blockdraft-0"


def test_cfg_prints_the_settings_and_runs_nothing(tmp_path, capsys):
    cli.run("train", ["experiment=demo", "--cfg", "job"])
    shown = OmegaConf.create(capsys.readouterr().out)
    assert (shown.data.limit, shown.train.batch_size, shown.schedule.stages.lk.share) == (220, 4, 0.85)
    assert list(tmp_path.iterdir()) == []


def test_a_saved_config_can_be_the_primary_one(chats, tmp_path):
    runs.job("prepare", "first", chats, "data.max_length=15")
    for flags in (["--config-path=first"], ["--config-dir=first", "--config-name=config"]):
        cli.run("prepare", [*flags, "output_dir=second"])
        assert runs.summary(tmp_path / "second") == runs.summary(tmp_path / "first")


def test_help_shows_this_commands_keys_with_their_values_and_meanings(capsys):
    shown = {}
    for command in COMMANDS:
        cli.run(command, ["--help", "--all", "data.max_length=77"])
        shown[command] = capsys.readouterr().out
    assert "data.max_length=77" in shown["prepare"]
    assert "The most tokens in a sample" in shown["prepare"]
    assert not any(key in shown["prepare"] for key in ("train.", "bench.", "decode."))
    assert "drafter.layers" not in shown["eval"]
    assert [entry.key for entry in entries() if entry.meaning.replace("`", "") not in "".join(shown.values())] == []


def test_the_short_help_imports_nothing_heavy():
    program = "import sys, blockdraft; blockdraft._main(); print(*{'torch', 'ray', 'transformers'} & set(sys.modules))"
    command = [sys.executable, "-c", program, "build", "--help", "experiment=demo"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tiny.ROOT).stdout
    assert shown.endswith("\n\n")
    assert "data.limit=220" in shown
    assert 20 < len(re.findall(r"^  \w+\.\S+=", shown, re.MULTILINE)) <= 32


def test_hydra_composes_a_job_once_even_on_top_of_a_saved_run(tmp_path, monkeypatch):
    save_config(runs.settings("seed=3", "train.anchors=5"), tmp_path, "build")
    compose = Mock(side_effect=Hydra.compose_config)
    monkeypatch.setattr(Hydra, "compose_config", lambda *given, **named: compose(*given, **named))
    invocation = runs.invocation(f"output_dir={tmp_path}", "seed=4", "wandb.name=${train.anchors}", command="build")
    settings = invocation.settings
    assert (compose.call_count, settings.seed, settings.train.anchors, settings.wandb.name) == (1, 4, 5, "5")


def test_the_merge_is_ordered_and_changes_none_of_its_layers():
    layers = (
        {"seed": 0, "train": {"steps": 1, "clip": 1, "anchors": 1}, "schedule": {"stages": {"a": 1, "b": 1}}},
        {"train": {"clip": 2, "anchors": 2}, "schedule": {"stages": {"c": 2, "d": 2}}},
        Written({"train": {"anchors": 3}, "seed": "${train.clip}"}, deleted=["schedule.stages.c"]),
    )
    before = deepcopy(layers)
    expected = {"seed": 2, "train": {"steps": 1, "clip": 2, "anchors": 3}, "schedule": {"stages": {"d": 2}}}
    assert (merge(*layers), layers) == ((expected, []), before)


def test_the_version(capsys):
    cli.main("train", ["--version"])
    assert capsys.readouterr().out == f"blockdraft {blockdraft.__version__}\n"


def test_eval_takes_the_target_that_the_drafter_names(cluster, chats, tmp_path):
    run = runs.job("train", tmp_path / "run", chats, "train.steps=1")
    cli.run("eval", [f"draft={run / 'draft'}", f"data.path={chats}", "data.limit=2", "decode.max_new_tokens=4"])
    summary = runs.summary(tmp_path / "outputs" / "eval")
    assert (summary["target"], summary["draft"]) == (str(tiny.TARGET), str(run / "draft"))
    assert summary["batched"]["batch_size"] == 2
    released = tiny.ROOT / "tests" / "formats" / "1" / "folders" / "export"  # only its card names the target
    assert target_on_card(released) == "/tmp/release/target"
