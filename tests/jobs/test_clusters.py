"""A Ray head that is started by the commands of docs/clusters.md, with a second node, all on loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors.engines.process import free_port
from actors.runtime.cluster import LOOPBACK_ONLY
from pipeline.serving.folder import read_drafter
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.wandb_files import wandb_endings, wandb_history, wandb_runs

pytestmark = pytest.mark.system
# `ray start` adds no node to a cluster that is held to loopback, so this does what it would.
SECOND_NODE = """
import signal, sys
from ray._private import node, parameter
options = {"resources": {"second": 1}, "num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000}
second = node.Node(parameter.RayParams(gcs_address=sys.argv[1], dashboard_agent_listen_port=0, **options))
print("The node has joined", flush=True)
signal.pause()
"""
# It leaves enough of the resource `first` for one capturer.
OTHER_TENANT = """
import ray, sys
ray.init(sys.argv[1])
assert ray.util.placement_group([{"first": 0.99}], lifetime="detached").wait(60)
"""


def commands_under(title):
    section = (tiny.ROOT / "docs" / "clusters.md").read_text().partition(f"\n## {title}\n")[2]
    return re.search(r"```bash\n(.*?)\n```", section, re.S)[1]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """The page's commands get free ports, and a small size."""
    home = tmp_path_factory.mktemp("home")
    ports = {"6379": str(free_port()), "8265": str(free_port())}
    address = f"127.0.0.1:{ports['6379']}"
    dashboard = f"--address=http://127.0.0.1:{ports['8265']}"
    preparing = commands_under("Preparing each node")
    assert all(f"{name}={value}" in preparing for name, value in LOOPBACK_ONLY.items() if "SOCKET" not in name)
    assert "echo '{}' > ~/ray_bootstrap_config.yaml" in preparing
    shell = {**LOOPBACK_ONLY, "HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment = {**shell, "RAY_AUTH_MODE": "token"}

    def script(commands, *more):
        text = re.sub("|".join(ports), lambda port: ports[port[0]], commands)
        return ["bash", "-ec", f"{text} {shlex.join(more)}"]

    def job(action, *rest):
        command = ["ray", "job", action, dashboard, *rest]
        return subprocess.run(command, capture_output=True, text=True, env=runs.user_environment(**environment))

    def worker():
        return runs.background([sys.executable, "-c", SECOND_NODE, address], home / "worker.log", **environment)

    with tempfile.TemporaryDirectory(dir="/tmp") as sessions:
        own = (f"--temp-dir={sessions}", f"--ray-client-server-port={free_port()}", "--dashboard-agent-listen-port=0")
        size = ('--resources={"first": 1}', "--num-cpus=1", "--num-gpus=0", "--object-store-memory=1000000000")
        command = script(f"{preparing}\n{commands_under('Starting the head')}", *own, *size)
        with runs.background(command, home / "head.log", **shell, PYTHONUNBUFFERED="1") as process:
            runs.wait_until(lambda: "will now block" in process.log.read_text(), process=process)
            yield SimpleNamespace(
                home=home,
                sessions=Path(sessions),
                process=process,
                address=address,
                shell=shell,
                environment=environment,
                script=script,
                job=job,
                worker=worker,
            )


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *LONG)


LONG = ("train.steps=60", "train.checkpoint_every=7")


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


def test_two_builds_by_the_page_take_turns_and_outlast_rays_folders(head, chats, tmp_path):
    """One is stopped, and resumed without its upload. This test ends the head, and so comes last."""
    project = tmp_path / "project"
    for package in ("actors", "conf", "jobs", "pipeline"):
        shutil.copytree(tiny.ROOT / package, project / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (project / "jobs" / "__init__.py").open("a") as file:
        file.write("print('the submitted copy')\n")
    shutil.copytree(tiny.TARGET, project / "my-model")
    shutil.copy(chats, project / "prompts.jsonl")
    small = runs.arguments("train", None, None, "train.steps=60", "train.checkpoint_every=1000", "wandb.mode=offline")
    small = [*(word for word in small if not word.startswith("target.path")), "cluster.capturer_resource=first"]
    root = head.home / "blockdraft" / "runs"
    tenant = [sys.executable, "-c", OTHER_TENANT, head.address]
    subprocess.run(tenant, env=runs.user_environment(**head.environment), check=True)

    def submitted(name):
        commands = commands_under("Submitting a job").replace("runs/first", f"runs/{name}")
        command = head.script(f"cd {shlex.quote(str(project))}\n{commands}", *small)
        return runs.background(command, tmp_path / f"{name}.log", **head.shell)

    with submitted("first") as first, submitted("second") as second:
        jobs = {root / "first": first, root / "second": second}

        def ended():
            return [run for run, job in jobs.items() if job.poll() is not None or (run / "summary.json").exists()]

        unbroken = runs.wait_until(ended, 600)[0]
        assert (unbroken / "summary.json").exists(), jobs[unbroken].log.read_text()
        (stopped,) = jobs.keys() - {unbroken}
        job = jobs[stopped]
        runs.wait_until(lambda: runs.steps_logged(stopped) >= 2, process=job)
        (trainer,) = runs.actors_of(head.process, "Trainer")
        trainer.suspend()  # or the run would end before the request arrives
        head.job("stop", "--no-wait", re.search(r"raysubmit_\w+", job.log.read_text())[0])
        runs.wait_until(lambda: "Stopping after a checkpoint" in job.log.read_text(), 30)
        trainer.resume()
        job.wait(120)
        assert jobs[unbroken].wait(60) == 0
    said = job.log.read_text()
    assert "the submitted copy" in said
    assert "the cluster has 0 of its 1 first free. Waiting for its turn" in said
    assert "Stopped." in said
    assert "Traceback" not in said

    shutil.rmtree(head.sessions / "session_latest" / "runtime_resources" / "working_dir_files")
    stopped_at = runs.steps_logged(stopped)
    assert (wandb_history(stopped)["step"], wandb_endings(stopped)[-1]) == ([*range(1, stopped_at + 1)], "preempted")
    config = {item.key: item.value_json for item in wandb_runs(stopped)[0].config.update}
    assert json.loads(config["ray_submission_id"]) in said
    result = head.job("submit", "--", "blockdraft", "build", f"output_dir=runs/{stopped.name}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Resuming from step {stopped_at} of 60" in result.stdout
    runs.assert_same_run(stopped, unbroken)

    runs.kill_all([head.process, *runs.descendants(head.process)])
    shutil.rmtree((head.sessions / "session_latest").resolve())
    for run in jobs:
        kept = [file for file in run.rglob("*") if file.is_file() and not {"logs", "wandb"} & set(file.parts)]
        assert [file for file in kept if os.fsencode(head.sessions) in file.read_bytes()] == []
        words = shlex.split(re.search(r".*sglang\.launch_server.*", (run / "draft" / "README.md").read_text())[0])
        target, draft = (words[words.index(flag) + 1] for flag in ("--model-path", "--speculative-draft-model-path"))
        assert read_target(target).fingerprint == tiny.spec().fingerprint
        assert read_drafter(draft, read_target(target)).config.proposals == 3
        assert json.loads((run / "draft" / "config.json").read_text())["blockdraft_target"] == target
