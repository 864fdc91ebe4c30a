"""`import blockdraft`, and users' projects whose modules have the names of ours."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray

import blockdraft
from tests import runs, tiny

NOTEBOOK = """
import os, signal, sys
import pipeline, blockdraft

before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), list(sys.path)
settings = {"target.path": sys.argv[1], "data": {"path": sys.argv[2]}, "experiment": "mine", "eval.prompts": 1}
result = blockdraft.train(settings, config_dir="conf")
assert before == (dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.path)
assert pipeline.MINE and not {"ray", "torch", "jobs"} & set(sys.modules)
assert result.summary["steps"] == 2 and (result.output_dir / "draft" / "config.json").exists()
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pipeline.py").write_text("MINE = True")
    (tmp_path / "actors.py").write_text("raise SystemExit('the wrong actors')")
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "__init__.py").touch()
    recipe = "# @package _global_\ntrain: {steps: 2}\ndecode: {max_new_tokens: 4}\nwandb: {mode: disabled}"
    (tmp_path / "conf" / "experiment" / "mine.yaml").write_text(recipe)
    return tmp_path


def call(folder, *command, **environment):
    result = subprocess.run(
        command, cwd=folder, env=runs.user_environment(**environment), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.system
def test_a_program_in_a_project_with_our_names_trains_and_is_left_as_it_was(project, chats):
    (project / "jobs.py").write_text("raise SystemExit('the wrong jobs')")
    shown = call(project, sys.executable, "-c", NOTEBOOK, tiny.TARGET, chats, PYTHONPATH=str(project))
    assert "Accepted length" in shown


@pytest.mark.system
@pytest.mark.parametrize(
    "entry", [[Path(sys.executable).with_name("blockdraft"), "train"], [sys.executable, "-mjobs.train"]]
)
def test_the_commands_train_in_such_a_project(entry, project, chats):
    call(project, *entry, f"target.path={tiny.TARGET}", f"data.path={chats}", "--config-dir=conf", "experiment=mine")
    assert runs.summary(project / "outputs" / "train")["steps"] == 2


@pytest.mark.system
def test_a_call_joins_the_callers_cluster_and_leaves_it_connected(cluster, chats, tmp_path):
    def ray_jobs():
        return len(ray._private.state.jobs())

    before = ray_jobs(), dict(os.environ)
    settings = {"target.path": tiny.TARGET, "data.path": [chats], "data.limit": np.int64(2), "output_dir": tmp_path}
    result = blockdraft.regenerate({**settings, "decode": {"max_new_tokens": 3}})
    assert (result.output_dir, result.summary["records"]) == (tmp_path, 2)
    assert (ray_jobs() - 1, dict(os.environ)) == before


def test_a_mistake_is_raised():
    with pytest.raises(blockdraft.UserError, match=r"^There is no setting sed\. Did you mean seed\?$"):
        blockdraft.prepare({"sed": 1})
    with pytest.raises(blockdraft.UserError, match="takes a dict"):
        blockdraft.prepare("seed=1")


def test_python_values_arrive_as_they_are():
    texts = ["null", 'it\'s [a], "b" \\', "two\nlines", "007", "é{}"]
    options = {"flag": False, "rate": 1e-7, "nothing": None, "list": [1, "a,b", {"c": 2}], "empty": {}}
    for text in texts:
        given = {"output_dir": text, "data.path": [text, "x"], "target": {"options": {**options, "text": text}}}
        settings = runs.invocation(from_python={**given, "decode.regex": "'a'", "drafter": "dspark"}).settings
        assert (settings.output_dir, settings.data.path) == (text, [text, "x"])
        assert settings.target.options == {**options, "text": text}
        assert (settings.decode.regex, settings.drafter.kind) == ("'a'", "dspark")


def test_variables_and_empty_sections_from_python():
    given = {"experiment": "demo", "train": {}, "+place": "/data/é (1),b", "data.path": "${place}"}
    settings = runs.invocation(from_python=given).settings
    assert (settings.train.epochs, settings.data.path) == (7, "/data/é (1),b")


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_call_stops_with_a_checkpoint_when_its_caller_does(stop, chats, tmp_path):
    folder = tmp_path / "run"
    settings = dict(one.split("=") for one in runs.arguments("train", folder, chats, "train.steps=100000"))
    program = f"import blockdraft, signal; signal.signal(2, signal.default_int_handler); blockdraft.train({settings})"
    with runs.background([sys.executable, "-c", program], tmp_path / "log") as caller:
        runs.wait_until(lambda: runs.steps_logged(folder) > 2, process=caller)
        children = runs.descendants(caller)
        caller.send_signal(stop)
        try:
            runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
        finally:
            runs.kill_all(children)
    assert (folder / "checkpoints" / f"step-{runs.steps_logged(folder):08d}").exists(), (tmp_path / "log").read_text()
