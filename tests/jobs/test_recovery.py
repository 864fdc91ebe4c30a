"""Real processes, really killed. A dead process may cost time, and must not change the result."""

import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from pipeline.errors import UserError
from tests import runs

pytestmark = pytest.mark.system
LONG = ("train.steps=80", "train.checkpoint_every=6", "cluster.trainers=2", "drafter=dspark")  # stages switch at 40


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *LONG)


def pause_at(job, folder, step):
    """Stop the driver soon after `step`, so that what follows happens at about that step."""
    runs.wait_until(lambda: runs.steps_logged(folder) >= step, pause=0.002, process=job)
    job.suspend()


def test_killing_a_capturer_and_trainers_on_either_side_of_the_stage_switch(unbroken, chats, tmp_path):
    folder = tmp_path / "run"
    log = tmp_path / "log"
    with runs.background(runs.command_line("train", folder, chats, *LONG, runs.RESTARTS), log) as job:
        for step, name, index in ((3, "TargetWorker", 0), (20, "Trainer", 0), (50, "Trainer", 1)):
            pause_at(job, folder, step)
            runs.actors_of(job, name)[index].kill()
            job.resume()
        assert job.wait(240) == 0, log.read_text()
    assert [log.read_text().count(f"Restarting {what}") for what in ("an actor", "the trainers")] == [1, 2]
    runs.assert_same_run(folder, unbroken)


def kill_in_mid_checkpoint(job, folder):
    trainers = runs.actors_of(job, "Trainer")
    partial = folder / "checkpoints" / ".writing"
    while True:
        runs.wait_until(partial.exists, 60, pause=0, process=job)
        for trainer in trainers:
            trainer.suspend()
        if partial.exists():
            runs.kill_all([job, *runs.descendants(job)])
            return
        for trainer in trainers:
            trainer.resume()


def private_folders(job):
    return list(Path("/tmp").glob(f"blockdraft-{job.pid}-*")) + list(
        Path(tempfile.gettempdir()).glob(f"blockdraft-{job.pid}-*")
    )


def test_killing_and_stopping_the_whole_job(unbroken, chats, tmp_path, capsys):
    folder = tmp_path / "run"
    log = tmp_path / "log"
    command = runs.command_line("train", folder, chats, *LONG, "wandb.mode=offline")

    with runs.background(command, log) as job:
        pause_at(job, folder, 8)
        with pytest.raises(UserError, match="Another job is running"):
            runs.job("train", folder, chats, *LONG)
        job.resume()
        kill_in_mid_checkpoint(job, folder)
    assert (folder / "checkpoints" / ".writing").exists()
    (abandoned,) = set(private_folders(job))

    for step, stop in ((32, lambda job: os.killpg(job.pid, signal.SIGINT)), (44, lambda job: job.terminate())):
        with runs.background(command, log) as job:
            pause_at(job, folder, step)
            children = runs.descendants(job)
            mapped = {
                m.path
                for child in filter(runs.alive, children)
                for m in child.memory_maps()
                if m.path.startswith("/dev/shm/")
            }
            stop(job)
            job.resume()
            assert job.wait(60) == 130, log.read_text()
        runs.wait_until(lambda children=children: not any(map(runs.alive, children)), 10)
        assert mapped
        assert [path for path in (abandoned, *private_folders(job), *map(Path, mapped)) if path.exists()] == []
        assert max((folder / "checkpoints").iterdir()).name == f"step-{runs.steps_logged(folder):08d}"

    with runs.background(command, log) as job:
        pause_at(job, folder, 62)
        children = [child for child in runs.descendants(job) if runs.alive(child)]
        agents = [child for child in children if "Agent" in "".join(child.cmdline()[:1])]
        job.kill()
    runs.kill_all(agents)  # two of Ray's own, which would first try for a minute to report to the dead cluster
    with suppress(AssertionError):
        runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
    assert [child.cmdline() for child in children if runs.alive(child)] == []
    assert "Traceback" not in log.read_text()

    earlier, last = sorted((folder / "checkpoints").glob("step-*"))[-2:]
    (last / "optimizer.safetensors").write_bytes((last / "optimizer.safetensors").read_bytes()[:-4] + b"rot!")
    runs.job("train", folder, chats, *LONG, "wandb.mode=offline")
    shown = capsys.readouterr()
    assert f"{last} is damaged" in shown.err
    assert f"Resuming from step {int(earlier.name[5:])} of 80" in shown.out
    runs.assert_same_run(folder, unbroken)
    assert len({file.name for file in folder.glob("wandb/offline-run-*/run-*.wandb")}) == 1


@pytest.mark.parametrize(("victim", "name"), [("raylet", "raylet"), ("gcs_server", "GCS")])
def test_the_loss_of_the_cluster_ends_the_job_and_the_same_command_finishes(victim, name, unbroken, chats, tmp_path):
    folder = tmp_path / "run"
    log = tmp_path / "log"
    with runs.background(runs.command_line("train", folder, chats, *LONG), log) as job:
        pause_at(job, folder, 20)
        (private,) = set(private_folders(job))
        assert private.stat().st_mode & 0o777 == 0o700
        children = runs.descendants(job)
        next(child for child in children if runs.alive(child) and child.name() == victim).kill()
        job.resume()
        assert job.wait(60) == 1
    assert f"The Ray cluster is lost: its {name} died" in log.read_text()
    assert "Traceback" not in log.read_text()
    runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
    runs.assert_same_run(runs.job("train", folder, chats, *LONG), unbroken)
