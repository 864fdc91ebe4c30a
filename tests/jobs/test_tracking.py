"""The tracker with the real W&B, offline and against a stand-in for its server."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

import psutil
import pytest

from jobs.config.arguments import read_arguments
from jobs.config.saving import save_config
from jobs.launch.running import invocations_of
from jobs.reporting.metrics import rewound_logs
from jobs.reporting.segment import check_tracking, mode_of
from jobs.reporting.tracking import RunLog, Tracker
from jobs.training.stopping import StopRequested
from pipeline.decoding.statistics import Score
from pipeline.errors import UserError
from tests import runs
from tests.jobs.test_metrics import FORMATS, SKIPPED
from tests.wandb_files import wandb_endings, wandb_history, wandb_parts, wandb_runs
from tests.wandb_server import stand_in_wandb

ID = "0123456789ab"
ONLINE = "wandb.mode=online"


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path_factory):
    with stand_in_wandb(monkeypatch, tmp_path_factory.mktemp("home")) as server:
        yield server
    assert [path for path, _ in server.requests if not re.match("/(graphql|files|upload)", path)] == []
    assert wandb_processes() == []


@pytest.fixture
def variables(monkeypatch):
    return lambda **values: [monkeypatch.setenv(f"WANDB_{name}", str(value)) for name, value in values.items()]


def wandb_processes():
    return [child for child in psutil.Process().children() if runs.alive(child) and child.name() == "wandb-core"]


@contextmanager
def job(folder, *overrides, checkpoint=0):
    invocation = runs.invocation(f"output_dir={folder}", *overrides)
    folder.mkdir(exist_ok=True)
    with Tracker(invocation) as tracker:
        tracker.start(ID, invocation.settings, "c0ffee")
        log = RunLog(*rewound_logs(folder, checkpoint), tracker)
        tracker.follow(log.metrics, log.scores, "held_out")
        yield log


def train(log, *steps):
    for step in steps:
        metrics = replace(SKIPPED, step=step)
        log.metrics.add(metrics.as_line())
        log.tracker.step(metrics)
    score = Score(steps[-1], 1.5, 1.5, 1.5)
    log.scores.add(asdict(score))
    log.tracker.score("held_out", score)


def signal_wandb(how):
    """Return once it has hung up."""
    (process,) = wandb_processes()
    getattr(process, how)()
    runs.wait_until(lambda: not runs.alive(process) or not process.net_connections("unix"), 20)


def sync(said, cwd):
    (command,) = re.findall("wandb sync .*", said)
    subprocess.run(f"WANDB_ERROR_REPORTING=false {sys.executable} -m {command}", shell=True, check=True, cwd=cwd)


def test_the_variables_hold_unless_a_key_is_set_and_a_resume_stays_in_its_run(variables, server, tmp_path, capsys):
    named = {"PROJECT": "team", "NAME": "mine", "ENTITY": "us", "RUN_ID": "chosen"}
    variables(**named, RUN_GROUP="g", TAGS="a,b", NOTES="n", JOB_TYPE="j", DIR=tmp_path / "elsewhere")
    with job(tmp_path / "run", "wandb.entity=others"):
        pass
    variables(**dict.fromkeys((*named, "TAGS", "MODE"), ""))
    with job(tmp_path / "run", "wandb.tags=[c]"):
        pass
    first, second = wandb_runs(tmp_path / "elsewhere")
    for run in (first, second):
        assert (run.project, run.display_name, run.entity, run.run_id) == ("team", "mine", "others", "chosen")
    assert (first.run_group, first.notes, first.job_type, first.tags, second.tags) == ("g", "n", "j", ["a", "b"], ["c"])
    assert not (tmp_path / "run" / "wandb").exists()
    assert capsys.readouterr().out.count("the run is offline") == 2
    assert server.requests == []  # though there is a key


@pytest.mark.parametrize(
    ("key", "variable", "mode"),
    [
        ("null", "", "offline"),
        ("null", "online", "online"),
        ("null", "disabled", "disabled"),
        ("offline", "online", "offline"),
    ],
)
def test_a_saved_run_keeps_the_mode_only_if_that_was_chosen(key, variable, mode, variables, tmp_path):
    save_config(runs.settings(f"wandb.mode={key}"), tmp_path, "train")
    variables(MODE=variable)
    assert mode_of(runs.settings(f"output_dir={tmp_path}").wandb) == mode


@pytest.mark.parametrize("saved", ["offline", "online"])
def test_a_releases_run_keeps_its_mode_and_waits_its_turn(saved, tmp_path):
    text = (FORMATS / "2/folders/train/config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("mode: disabled", f"mode: {saved}"))
    chosen = runs.settings(f"output_dir={tmp_path}")
    assert (chosen.wandb.mode, chosen.wandb.project, chosen.cluster.wait_seconds) == (saved, "blockdraft", None)


def test_a_sweep_takes_the_variables_and_keeps_its_runs_apart(variables, tmp_path):
    variables(RUN_GROUP="g", TAGS="a", RUN_ID="chosen")
    _, invocation = invocations_of("train", read_arguments([f"output_dir={tmp_path}", "-m", "seed=3,4"]))
    with Tracker(invocation) as tracker:
        tracker.start(ID, invocation.settings, None)
    (run,) = wandb_runs(tmp_path / "1")
    assert (run.run_id, run.run_group, run.tags) == ("chosen-1", "g", ["a", "seed=4"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("MODE", "on", "WANDB_MODE is 'on'"),
        ("PROJECT", "a/b", "project name 'a/b'"),
        ("TAGS", "a,,b", "run_tags.*empty"),
    ],
)
def test_a_bad_variable_is_refused_early(name, value, message, variables):
    variables(**{name: value})
    with pytest.raises(UserError, match=message):
        check_tracking(runs.settings().wandb)


def test_offline_segments_have_each_step_once_however_they_end_and_upload_as_one_run(server, tmp_path, capsys):
    folder = tmp_path / "a run"
    with job(folder) as log:
        train(log, *range(1, 201))
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    os.truncate(file, 2 * 32768)  # as a kill leaves it
    assert 1 < len(wandb_history(folder)["step"]) < 199
    with suppress(StopRequested), job(folder, checkpoint=200) as log:
        signal_wandb("terminate")  # as `ray job stop` does
        train(log, 201)
        raise StopRequested
    assert (wandb_endings(folder)[-1], wandb_history(folder)["step"]) == ("preempted", list(range(1, 202)))
    capsys.readouterr()
    with suppress(UserError), job(folder, checkpoint=200) as log:
        signal_wandb("kill")
        train(log, 201, 202)
        raise UserError("A fault.")
    assert wandb_endings(folder)[-1] == "failed"
    logged = wandb_history(folder)
    assert (logged["step"], logged["held_out/step"]) == (list(range(1, 203)), [200, 201, 202])
    numbers = [record.history.step.num for part in wandb_parts(folder) for record in part if record.history.item]
    assert numbers == list(range(205))
    assert server.requests == []

    sync(capsys.readouterr().out, tmp_path)
    (run,) = server.runs.values()
    assert (run.logged("step"), run.state) == (logged["step"], "failed")
    assert run.logged("_step") == sorted(set(run.logged("_step")))


def test_online_a_stop_is_a_preemption_and_an_outage_costs_nothing(variables, server, tmp_path, capsys):
    variables(MODE="online")
    with suppress(KeyboardInterrupt), job(tmp_path) as log:
        train(log, 1, 2)
        server.failure_delay = 1
        signal_wandb("terminate")
        train(log, 3)
        raise KeyboardInterrupt
    run = server.runs[f"me/blockdraft/{ID}"]
    assert (run.state, run.logged("step")) == ("preempted", [1, 2, 3])
    assert capsys.readouterr().out == f"W&B: the run is at {server.url}/me/blockdraft/runs/{ID}\n"

    variables(FINISH_TIMEOUT=0.5)
    with job(tmp_path, checkpoint=3) as log:
        server.status = None
        train(log, 4, 5)
        began = time.monotonic()
    assert time.monotonic() - began < 15
    assert "did not take the end of the run in time" in capsys.readouterr().err

    server.status = 200
    variables(FINISH_TIMEOUT="")
    with job(tmp_path, checkpoint=5) as log:
        train(log, 6)
    assert (run.state, run.logged("step"), run.logged("held_out/step")) == (
        "finished",
        [1, 2, 3, 4, 5, 6],
        [2, 3, 5, 6],
    )
    assert run.logged("_step") == list(range(len(run.history)))


def test_a_server_that_is_down_at_the_start_leaves_the_job_offline(variables, server, tmp_path, capsys):
    server.status = 503
    variables(INIT_TIMEOUT=0.5, HTTP_TIMEOUT=1)
    check_tracking(runs.settings(ONLINE).wandb)
    with job(tmp_path, ONLINE) as log:
        train(log, 1)
    assert (wandb_history(tmp_path)["step"], wandb_endings(tmp_path)) == ([1], ["finished"])
    said = capsys.readouterr()
    assert "does not answer" in said.err and "wandb sync" in said.out


def test_a_project_that_is_refused_is_the_users_to_mend(server, tmp_path):
    server.status = 403
    with pytest.raises(UserError, match=r"W&B cannot start .*Not for you"), job(tmp_path, ONLINE):
        pass


def test_the_server_gets_the_ids_and_no_secret_code_or_console(variables, server, tmp_path, monkeypatch):
    secret = "hunter2-of-twenty-four-c"
    for command in (["init", "-q"], ["remote", "add", "origin", f"https://{secret}@host.invalid/ours"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    variables(SAVE_CODE="true", CONSOLE="wrap", ERROR_REPORTING="true")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "raysubmit_1"}}))
    given = (f"target.options.api_key={secret}", "data.template_options.system=Our rules")
    monkeypatch.setattr(sys, "argv", [__file__, *given])
    with job(tmp_path, ONLINE, *given):
        print("A prompt")
    config = json.loads(server.runs[f"me/blockdraft/{ID}"].fields["config"])
    assert (config["ray_submission_id"]["value"], config["target_commit"]["value"]) == ("raysubmit_1", "c0ffee")
    sent = b"".join(body for _, body in server.requests)
    assert [text for text in (secret, "Our rules", "A prompt", "diff.patch") if text.encode() in sent] == []
