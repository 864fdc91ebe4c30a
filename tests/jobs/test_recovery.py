"""Real processes, really killed. A dead process may cost time, and must not change the result."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch

from pipeline.errors import UserError
from tests import runs, tiny

LONG = ("train.steps=80", "train.checkpoint_every=6", "cluster.trainers=2", "drafter=dspark")  # stages switch at 40


@pytest.fixture(scope="module")
def unbroken(cluster, chats, tmp_path_factory):
    return runs.job("train", tmp_path_factory.mktemp("unbroken"), chats, *LONG)


def pause_at(job, folder, step):
    """Stop the driver soon after `step`, so that what follows happens at about that step."""
    runs.wait_until(lambda: runs.steps_logged(folder) >= step or job.poll() is not None, pause=0.002)
    job.suspend()


def test_killing_a_capturer_and_trainers_on_either_side_of_the_stage_switch(unbroken, chats, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    with runs.background(runs.command_line("train", folder, chats, *LONG), log) as job:
        for step, name, index in ((3, "Capturer", 0), (20, "Trainer", 0), (50, "Trainer", 1)):
            pause_at(job, folder, step)
            runs.actors_of(job, name)[index].kill()
            job.resume()
        assert job.wait(240) == 0, log.read_text()
    assert [log.read_text().count(f"Restarting {what}") for what in ("an actor", "the trainers")] == [1, 2]
    runs.assert_same_run(folder, unbroken)


def kill_in_mid_checkpoint(job, folder):
    trainers, partial = runs.actors_of(job, "Trainer"), folder / "checkpoints" / ".writing"
    while True:
        runs.wait_until(partial.exists, 60, pause=0)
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
    folder, log = tmp_path / "run", tmp_path / "log"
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
        children = runs.descendants(job)
        job.kill()
    runs.wait_until(lambda: not any(map(runs.alive, children)), 60)
    assert "Traceback" not in log.read_text()

    earlier, last = sorted((folder / "checkpoints").glob("step-*"))[-2:]
    (last / "optimizer.safetensors").write_bytes((last / "optimizer.safetensors").read_bytes()[:-4] + b"rot!")
    runs.job("train", folder, chats, *LONG, "wandb.mode=offline")
    shown = capsys.readouterr()
    assert f"{last} is damaged" in shown.err
    assert f"Resuming from step {int(earlier.name[5:])} of 80" in shown.out
    runs.assert_same_run(folder, unbroken)
    assert len({file.name for file in folder.glob("wandb/offline-run-*/run-*.wandb")}) == 1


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
    with pytest.raises(UserError, match=f"{named}.* another output_dir.* train.init_from"):
        runs.job("train", unbroken, chats, *LONG, change)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_resuming_two_trainers_as_one_and_one_as_two(dtype, tolerance, cluster, chats, tmp_path):
    options = (f"cluster.dtype={dtype}", "train.checkpoint_every=2", "train.keep_checkpoints=3")
    whole = runs.job("train", tmp_path / "whole", chats, *options, "cluster.trainers=2")
    folder = shutil.copytree(whole, tmp_path / "resumed")
    expected, early = runs.final_weights(whole), runs.load_file(whole / "checkpoints/step-00000002/weights.safetensors")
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
