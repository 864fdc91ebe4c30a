"""One rule for relative paths, and none that Ray deletes in what a job leaves. test_clusters.py submits real jobs."""

import json
import shutil
from pathlib import Path

import pytest

from jobs.config.values import input_paths
from jobs.inputs.finding import found_inputs
from pipeline.errors import UserError
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.families import save_lora


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The job is submitted, and has no upload."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blockdraft").mkdir()
    return tmp_path / "blockdraft"


@pytest.fixture
def upload(root, chats, tmp_path, monkeypatch):
    folder = tmp_path / "session" / "runtime_resources" / "working_dir_files" / "_ray_pkg_0"
    shutil.copytree(tiny.TARGET, folder / "my-model")
    (folder / "data").mkdir()
    shutil.copy(chats, folder / "data")
    monkeypatch.chdir(folder)
    return folder


def found(folder, *overrides):
    with found_inputs(runs.settings(*overrides), folder) as settings:
        return input_paths(settings)


def test_without_an_upload_outputs_and_inputs_start_from_the_root_too(root, chats):
    shutil.copytree(tiny.TARGET, root / "my-model")
    shutil.copy(chats, root)
    runs.job("prepare", "runs/first", "*.jsonl", "target.path=my-model")
    assert f"path: {root / 'my-model'}" in (root / "runs" / "first" / "config.yaml").read_text()


@pytest.mark.parametrize("data", ["data/chats.jsonl", "data", "d*/*.jsonl", "file://{}/data"])
def test_a_plan_can_be_used_once_its_upload_is_gone(data, upload, root, tmp_path, monkeypatch):
    (upload / "any.ebnf").write_text('root ::= "w1"')
    runs.job("plan", "plan[1]", data.format(upload), "target.path=my-model", "decode.ebnf=any.ebnf")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "session")
    folder = root / "plan[1]"
    assert all("_ray_pkg" not in (folder / name).read_text() for name in ("recipe.yaml", "plan.json"))
    runs.job(
        "prepare", "out", None, f"--config-dir={folder}", "--config-name=recipe", "target.path=" + str(tiny.TARGET)
    )
    saved = runs.settings(f"--config-dir={folder}", "--config-name=recipe")
    assert read_target(saved.target.path).fingerprint == tiny.spec().fingerprint
    assert Path(saved.decode.ebnf).read_text() == 'root ::= "w1"'
    assert [file.stat().st_mode & 0o077 for file in folder.rglob("chats.jsonl")] == [0]
    assert (Path(saved.target.path) / "config.json").stat().st_mode == (folder / "plan.json").stat().st_mode


def test_an_export_names_neither_an_uploaded_adapter_nor_its_base(upload, root, tmp_path, monkeypatch):
    save_lora(upload / "lora", base="my-model")
    tiny.saved_drafter("dflash", upload / "drafter")
    runs.job("export", "out", None, "draft=drafter", "target.path=lora")
    before = read_target("lora").fingerprint
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "session")
    assert "_ray_pkg" not in (root / "out" / "README.md").read_text()
    named = json.loads((root / "out" / "config.json").read_text())["blockdraft_target"]
    assert read_target(named).fingerprint == before


def test_an_export_takes_none_of_a_runs_prompts_along(upload, root):
    tiny.saved_drafter("dflash", upload / "run" / "draft")
    for name in (".run-id", "data.jsonl"):
        (upload / "run" / name).touch()
    runs.job("export", "out", "data", "draft=run/draft", "target.path=my-model")
    assert [copy.name for copy in root.glob("out/.uploads/*/*")] == ["my-model"]


def test_a_later_upload_leaves_the_earlier_copy_as_it_is(upload, root):
    first = found(root, "target.path=my-model")
    assert found(root, "target.path=./my-model/") == first
    tiny.retrained(upload / "my-model")
    assert found(root, "target.path=my-model") != first
    assert read_target(*first["target.path"]).fingerprint == tiny.spec().fingerprint


def test_a_drafter_comes_with_its_run_whose_prompts_are_private(upload, root):
    tiny.saved_drafter("dflash", upload / "run" / "draft")
    shutil.copytree(upload / "data", upload / "run" / ".uploads" / "0")
    for name in (".run-id", "report.html"):
        (upload / "run" / name).touch()
    (draft,) = found(root, "draft=run/draft")["draft"]
    for name in ("report.html", ".uploads/0/chats.jsonl"):
        assert (Path(draft).parent / name).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("data", ["my-model/data", "my-model/*/*.jsonl"])
def test_prompts_in_the_models_folder_are_private_in_its_copy(data, upload, root):
    shutil.move(upload / "data", upload / "my-model")
    found(root, "target.path=my-model", f"data.path={data}")
    assert [file.stat().st_mode & 0o077 for file in root.rglob("chats.jsonl")] == [0, 0]


@pytest.mark.parametrize(
    ("command", "given"),
    [
        *(("prepare", "data.path=data/prompts.jsonl"), ("prepare", "data.path=logs/*.jsonl")),
        *(("prepare", "target.path=model"), ("plan", "decode.ebnf=any.ebnf"), ("export", "checkpoint=run")),
    ],
)
def test_a_missing_input_says_where_it_was_looked_for_and_why(command, given, upload, root):
    with pytest.raises(UserError) as error:
        runs.job(command, "out", "data", given)
    assert f", in {upload} and {root}. " in str(error.value)
    assert ".gitignore" in str(error.value)


def test_a_model_whose_weights_were_not_uploaded_says_why_and_leaves_nothing(upload, root):
    (upload / "my-model" / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"no safetensors weights.*\.gitignore"):
        runs.job("train", "out", "data", "target.path=my-model")
    assert list(root.iterdir()) == []


def test_a_job_without_an_upload_says_so(root, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=f"in {tmp_path} and {root}. The job was submitted without --working-dir"):
        runs.job("prepare", "out", "prompts.jsonl")
    monkeypatch.delenv("RAY_JOB_CONFIG_JSON_ENV_VAR")
    with pytest.raises(UserError, match=f"It was looked for in {tmp_path}.$"):
        runs.job("prepare", "out", "prompts.jsonl")


def test_a_deleted_record_is_in_no_copy_once_a_job_has_succeeded(upload, root):
    def copies():
        return sorted(file.read_text() for file in root.rglob("*.jsonl"))

    first = (upload / "data" / "chats.jsonl").read_text()
    (upload / "other.jsonl").write_text("other")
    found(root, "data.path=other.jsonl")
    found(root, "data.path=data/chats.jsonl")
    (upload / "data" / "chats.jsonl").write_text("fewer")
    with pytest.raises(UserError), found_inputs(runs.settings("data.path=data/chats.jsonl"), root):
        raise UserError("The job fails.")
    assert copies() == ["fewer", "other", first]
    found(root, "data.path=data/chats.jsonl")
    assert copies() == ["fewer", "other"]
