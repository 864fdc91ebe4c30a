"""A Ray head started by the Docker entry script, with a second node, all on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors.engines.sglang.launch import free_port
from actors.runtime.cluster import LOOPBACK_ONLY
from tests import runs, tiny
from tests.wandb_files import wandb_endings, wandb_history, wandb_runs

pytestmark = pytest.mark.system
ENTRY = str(tiny.ROOT / "docker" / "entry.sh")
# `ray start` adds no node to a cluster that is held to loopback, so this does what it would.
SECOND_NODE = """
import signal, sys
from ray._private import node, parameter
options = {"resources": {"second": 1}, "num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000}
second = node.Node(parameter.RayParams(gcs_address=sys.argv[1], dashboard_agent_listen_port=0, **options))
print("The node has joined", flush=True)
signal.pause()
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    port = free_port()
    dashboard = free_port()
    environment = {
        **LOOPBACK_ONLY,
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_JOB_STOP_WAIT_TIME_S": "60",
        "DASHBOARD_PORT": str(dashboard),
        "STORE_GB": "1",
    }

    def call(*command):
        return subprocess.run(
            command, capture_output=True, text=True, env=runs.user_environment(**environment), cwd=tiny.ROOT
        )

    def worker():
        command = [sys.executable, "-c", SECOND_NODE, f"127.0.0.1:{port}"]
        return runs.background(command, home / "worker.log", **environment)

    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        ports = (f"--port={port}", f"--ray-client-server-port={free_port()}", "--dashboard-agent-listen-port=0")
        resources = ('--resources={"first": 1}', "--num-cpus=1", "--num-gpus=0")
        command = [ENTRY, "head", f"--temp-dir={sockets}", *ports, *resources]
        with runs.background(command, home / "head.log", **environment) as process:
            runs.wait_until(lambda: call(ENTRY, "ready").returncode == 0, pause=1, process=process)
            job = ("ray", "job")
            address = f"--address=http://127.0.0.1:{dashboard}"
            yield SimpleNamespace(
                home=home,
                process=process,
                call=call,
                worker=worker,
                environment=environment,
                address=f"127.0.0.1:{port}",
                job=lambda action, *rest: call(*job, action, address, *rest),
            )


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *LONG)


LONG = ("train.steps=60", "train.checkpoint_every=7")


def test_ray_job_submit_runs_the_working_directory_stops_with_a_checkpoint_and_resumes(head, chats, unbroken, tmp_path):
    for package in ("actors", "conf", "jobs", "pipeline"):
        shutil.copytree(tiny.ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "jobs" / "__init__.py").open("a") as file:
        file.write("print('the submitted copy')\n")
    arguments = runs.arguments(
        "train", "outputs/submitted", chats, "train.steps=60", "train.checkpoint_every=1000", "wandb.mode=offline"
    )
    submit = (f"--working-dir={tmp_path}", "--", "python", "-m", "jobs.train", *arguments)
    folder = head.home / "blockdraft" / "outputs" / "submitted"  # not in Ray's copy of the working directory

    assert head.job("submit", "--no-wait", "--submission-id=first", *submit).returncode == 0

    def has_begun():
        assert "FAILED" not in head.job("status", "first").stdout.upper(), head.job("logs", "first").stdout
        return runs.actors_of(head.process, "Trainer")

    runs.wait_until(has_begun, pause=1, process=head.process)
    runs.wait_until(lambda: runs.steps_logged(folder) >= 2, 60, process=head.process)
    (trainer,) = runs.actors_of(head.process, "Trainer")
    trainer.suspend()  # or the run would end before the request arrives
    head.job("stop", "--no-wait", "first")
    runs.wait_until(lambda: "Stopping after a checkpoint" in head.job("logs", "first").stdout, 30)
    trainer.resume()
    runs.wait_until(lambda: list(folder.glob("checkpoints/step-*")) and not runs.alive(trainer), 30)
    runs.wait_until(lambda: "Stopped." in head.job("logs", "first").stdout, 60)
    runs.wait_until(lambda: "RUNNING" not in head.job("status", "first").stdout, 60)
    assert "Traceback" not in head.job("logs", "first").stdout
    stopped_at = runs.steps_logged(folder)
    assert (wandb_history(folder)["step"], wandb_endings(folder)[-1]) == ([*range(1, stopped_at + 1)], "preempted")
    assert {item.key: item.value_json for item in wandb_runs(folder)[0].config.update}["ray_submission_id"] == '"first"'

    result = head.job("submit", *submit)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the submitted copy" in result.stdout
    assert f"Resuming from step {stopped_at} of 60" in result.stdout
    runs.assert_same_run(folder, unbroken)


def test_capture_and_trainers_on_different_nodes_survive_the_loss_of_one(head, chats, unbroken, tmp_path):
    places = (f"cluster.address={head.address}", "cluster.capturer_resource=first", "cluster.trainer_resource=second")
    command = runs.command_line("train", tmp_path / "run", chats, *LONG, *places, runs.RESTARTS)
    with head.worker() as second:
        runs.wait_until(lambda: "has joined" in (head.home / "worker.log").read_text(), process=second)
        with runs.background(command, tmp_path / "log", **head.environment) as job:
            runs.wait_until(lambda: runs.steps_logged(tmp_path / "run") >= 10, process=job)
            found = [
                [len(runs.actors_of(node, name)) for name in ("TargetWorker", "Trainer")]
                for node in (head.process, second)
            ]
            runs.kill_all([second, *runs.descendants(second)])
            assert found == [[1, 0], [0, 1]], (tmp_path / "log").read_text()
            with head.worker():
                assert job.wait(240) == 0, (tmp_path / "log").read_text()
    assert "Restarting the trainers from step" in (tmp_path / "log").read_text()
    runs.assert_same_run(tmp_path / "run", unbroken)


def test_the_entry_script_submits_text_as_text_and_passes_failure_on(head, chats, tmp_path):
    folder = tmp_path / "it's $(touch x); here"
    result = head.call(ENTRY, "submit", "build", *runs.arguments("build", folder, chats, "train.steps=2"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert (folder / "draft" / "model.safetensors").exists()
    assert (folder / "report.html").exists()
    assert (head.home / "token").stat().st_mode & 0o077 == 0
    result = head.call(ENTRY, "submit", "train", "sed=1")
    assert (result.returncode, "Did you mean seed?" in result.stdout) == (1, True)


def test_the_compose_file():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    assert shutil.which(compose[0]), "This test needs Docker Compose, though no Docker engine."
    command = [*compose, "-f", tiny.ROOT / "docker" / "compose.yaml", "--profile=manual", "config", "--format=json"]
    result = subprocess.run(command, capture_output=True, check=True, env={**os.environ, "WANDB_API_KEY": "a key"})
    services = json.loads(result.stdout)["services"]
    head = services["head"]
    train = services["train"]
    assert head["ulimits"] == {"memlock": -1, "stack": 2**26}
    assert "target.engine=sglang" in train["command"]
    assert "SGLANG_CACHE_DIR=/cache/" in (tiny.ROOT / "docker" / "Dockerfile").read_text()
    assert [port["host_ip"] for port in head["ports"]] == ["127.0.0.1"]
    assert int(head["shm_size"]) > int(head["environment"]["STORE_GB"]) * 1e9
    assert head["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (head["environment"]["WANDB_API_KEY"], head["environment"]["RAY_JOB_STOP_WAIT_TIME_S"]) == ("a key", "300")
    assert {"/run/ray", "/cache", "/workspace/outputs"} <= {volume["target"] for volume in head["volumes"]}
    assert train["network_mode"] == "service:head"
    assert train["depends_on"]["head"]["condition"] == "service_healthy"
    image_root = re.search(r"COPY \. (\S+)", (tiny.ROOT / "docker" / "Dockerfile").read_text())[1]
    for script, *rest in (train["entrypoint"], services["job"]["entrypoint"], head["healthcheck"]["test"][1:]):
        assert str(tiny.ROOT / Path(script).relative_to(image_root)) == ENTRY
        assert f"\n{rest[0]})" in Path(ENTRY).read_text()
    assert runs.settings(*train["command"], command=train["entrypoint"][-1]).target.engine == "sglang"
    assert [(volume["source"], volume["target"]) for volume in train["volumes"]] == [("token", "/run/ray")]
