"""Real processes, really killed. A dead process may cost time, and must not change the result."""

import os
import re
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from pipeline.errors import UserError
from tests import runs, tiny
from tests.clusters import head_and_workers
from tests.traffic import logged

pytestmark = pytest.mark.system
LONG = ("train.steps=60", "cluster.trainers=2", "drafter=dspark")  # stages switch at 30
OFTEN = "train.checkpoint_every=6"
SELDOM = "train.checkpoint_every=500"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Most replies are of two sessions, so whatever happens, happens in the middle of one."""
    turns = [record["messages"] for record in tiny.chat_records(40)]
    sessions = [one for first in (0, 13) for one in logged([said for turn in turns[first:][:13] for said in turn])]
    return tiny.write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", [*sessions, *turns[26:]])


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *LONG)


def wait_for_step(job, folder, step):
    runs.wait_until(lambda: runs.steps_logged(folder) >= step, 400, pause=0.002, process=job)


def wait_for_words(job, words):
    runs.wait_until(lambda: words in job.log.read_text(), process=job)


@contextmanager
def paused(processes):
    """Tiny steps are so quick that the run would otherwise be far ahead by the time that something has happened."""
    for process in processes:
        process.suspend()
    yield
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def last_saved(folder):
    return int(max(folder.glob("checkpoints/step-*")).name[5:])


def kill_in_mid_checkpoint(job, folder):
    """Kill the driver and the trainer that is writing, and return the job's other processes."""
    writer = next(one for one in runs.actors_of(job, "Trainer") if "trainer-0" in os.readlink(f"/proc/{one.pid}/fd/1"))
    children = [child for child in runs.descendants(job) if runs.alive(child)]
    agents = [child for child in children if "Agent" in "".join(child.cmdline()[:1])]
    partial = folder / "checkpoints" / ".writing"
    while True:
        runs.wait_until(partial.exists, 60, pause=0, process=job)
        with paused([writer]):
            if partial.exists():
                # Two of Ray's own would first try for a minute to report to the dead cluster.
                runs.kill_all([job, writer, *agents])
                return children


def private_folders(job):
    return list(Path("/tmp").glob(f"blockdraft-{job.pid}-*")) + list(
        Path(tempfile.gettempdir()).glob(f"blockdraft-{job.pid}-*")
    )


def test_killing_and_stopping_actors_and_the_whole_job(unbroken, chats, tmp_path, capsys):
    folder = tmp_path / "run"
    log = tmp_path / "log"
    options = (*LONG, "wandb.mode=offline")

    with runs.background(runs.command_line("train", folder, chats, *options, OFTEN, runs.RESTARTS), log) as job:
        for step, name, index in ((3, "TargetWorker", 0), (20, "Trainer", 1)):
            wait_for_step(job, folder, step)
            with paused([job]):
                with pytest.raises(UserError, match="Another job is running"):
                    runs.job("train", folder, chats, *options)
                runs.actors_of(job, name)[index].kill()
        wait_for_words(job, "Restarting the trainers")
        wait_for_step(job, folder, 32)
        children = kill_in_mid_checkpoint(job, folder)
    assert [log.read_text().count(f"Restarting {what}") for what in ("an actor", "the trainers")] == [1, 1]
    assert (folder / "checkpoints" / ".writing").exists()
    with suppress(AssertionError):
        runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
    assert [child.cmdline() for child in children if runs.alive(child)] == []
    (abandoned,) = set(private_folders(job))
    assert abandoned.stat().st_mode & 0o777 == 0o700

    step = runs.steps_logged(folder) + 2
    with runs.background(runs.command_line("train", folder, chats, *options, SELDOM), log) as job:
        wait_for_step(job, folder, step)
        with paused(runs.actors_of(job, "Trainer")):
            children = list(filter(runs.alive, runs.descendants(job)))
            mapped = {one.path for child in children for one in child.memory_maps() if one.path.startswith("/dev/shm/")}
            os.killpg(job.pid, signal.SIGINT)  # as a terminal does
            wait_for_words(job, "Stopping after a checkpoint")
            for process in filter(runs.alive, [job, *children]):  # as Slurm and systemd do
                process.terminate()
            time.sleep(1)
        assert job.wait(60) == 130, log.read_text()
    runs.wait_until(lambda: not any(map(runs.alive, children)), 10)
    assert mapped
    assert [path for path in (abandoned, *private_folders(job), *map(Path, mapped)) if path.exists()] == []
    assert f"Saved up to step {runs.steps_logged(folder)}." in log.read_text()
    assert "Traceback" not in log.read_text()

    earlier, last = sorted((folder / "checkpoints").glob("step-*"))[-2:]
    (last / "optimizer.safetensors").write_bytes((last / "optimizer.safetensors").read_bytes()[:-4] + b"rot!")
    runs.job("train", folder, chats, *options)
    shown = capsys.readouterr()
    assert f"{last} is damaged" in shown.err
    assert f"Resuming from step {int(earlier.name[5:])} of 60" in shown.out
    runs.assert_same_run(folder, unbroken)
    assert len({file.name for file in folder.glob("wandb/offline-run-*/run-*.wandb")}) == 1


def test_a_drained_worker_and_sigterm_to_the_head_cost_no_whole_step(cluster, tmp_path):
    chats = tiny.write_lines(tmp_path / "chats.jsonl", tiny.chat_records(40))  # a session's would cross nodes
    unbroken = runs.job("train", tmp_path / "unbroken", chats, *LONG)
    folder = tmp_path / "run"
    command = runs.command_line("train", folder, chats, *LONG, "cluster.capturers=2")
    with (
        head_and_workers(tmp_path, 2) as ray,
        runs.background(command, tmp_path / "log", **ray.environment) as job,
    ):
        leaving, staying = ray.workers
        wait_for_step(job, folder, 5)
        with paused(runs.actors_of(leaving, "Trainer")):
            ray.drain(ray.nodes[0])
            time.sleep(2)
        wait_for_words(job, f"Ray is draining the node {ray.nodes[0][:8]}")
        moved_at = runs.steps_logged(folder)
        assert last_saved(folder) == moved_at

        wait_for_step(job, folder, moved_at + 5)
        with paused(runs.actors_of(staying, "Trainer")):
            ray.head.terminate()
            wait_for_words(job, "its head is being drained")
        assert job.wait(60) == 130, job.log.read_text()
        ray.head.wait(20)  # which does not have to wait for its deadline
    shown = job.log.read_text()
    assert f"Resuming from step {moved_at} of 60" in shown
    assert not re.search("Traceback|Restarting|memory", shown), shown
    assert last_saved(folder) == runs.steps_logged(folder) < 60
    places = runs.metrics(folder, "nodes", "local_share")
    assert places == [[2, 1]] * moved_at + [[1, 1]] * (len(places) - moved_at)  # captures stay on their node
    runs.assert_same_run(runs.job("train", folder, chats, *LONG), unbroken)


WAITING_FOR_AN_ACTOR = """
import time, ray
from actors.runtime.cluster import connected
from jobs.reporting.outcome import report_loss

@ray.remote(num_cpus=0)
class Sleeper:
    def sleep(self, seconds):
        time.sleep(seconds)

with connected("local", 0.1, report_loss):
    sleeper = Sleeper.remote()
    ray.get(sleeper.sleep.remote(0))
    print("Waiting", flush=True)
    ray.get(sleeper.sleep.remote(600))
"""


@pytest.mark.parametrize(("victim", "name"), [("raylet", "raylet"), ("gcs_server", "GCS")])
def test_the_loss_of_the_cluster_ends_the_job(victim, name, tmp_path):
    with runs.background([sys.executable, "-c", WAITING_FOR_AN_ACTOR], tmp_path / "log") as job:
        wait_for_words(job, "Waiting")
        children = list(filter(runs.alive, runs.descendants(job)))
        next(child for child in children if child.name() == victim).kill()
        assert job.wait(60) == 1
    assert f"The Ray cluster is lost: its {name} died of SIGKILL" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()
    runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
