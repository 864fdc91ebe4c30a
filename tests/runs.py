"""Run the commands on the tiny target, in this process or as a user would."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
from safetensors.torch import load_file
from torch.testing import assert_close

from jobs.launch import cli
from tests import tiny

COMMON = {
    "target.path": tiny.TARGET,
    "cluster.threads": 1,
    "cluster.device": "cpu",
    "cluster.max_restarts": 0,  # or a restart would hide an actor's crash
    "decode.max_new_tokens": 16,
}
RESTARTS = "cluster.max_restarts=3"
# Several micro-batches a step, both stages in six steps, and nothing that a test has not asked for.
TRAIN = {
    "train.steps": 6,
    "train.learning_rate": 0.002,
    "drafter.proposals": 3,
    "train.batch_size": 5,
    "train.anchors": 6,
    "train.row_tokens": 48,
    "schedule.stages.lk.share": 0.5,
    "schedule.stages.e2e_tv.share": 0.5,
    "eval.prompts": 0,
    "wandb.mode": "disabled",
}


def arguments(command, output_dir, data, *overrides):
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    usual = {**COMMON, **(TRAIN if command == "train" else {}), "output_dir": output_dir, "data.path": data}
    return [*(f"{key}={value}" for key, value in usual.items() if key not in given and value is not None), *overrides]


def job(command, output_dir, data, *overrides):
    cli.run(command, arguments(command, output_dir, data, *overrides))
    return output_dir


def settings(*arguments, command="train"):
    return invocation(*arguments, command=command).settings


def invocation(*arguments, command="train", from_python=None):
    from jobs.launch.running import read_invocation

    return read_invocation(command, arguments, from_python)


def opened_run(*arguments):
    """What `train` has settled by the time that it starts its actors."""
    from jobs.training.run import open_run

    return open_run(invocation(*arguments), gpus=0)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def command_line(command, output_dir, data, *overrides):
    return [sys.executable, "-m", f"jobs.{command}", *arguments(command, output_dir, data, *overrides)]


def user_environment(**more):
    """Without the switches that the shared cluster has set: a job has to set its own."""
    ours = ("RAY_", "GLOO_", "NCCL_", "WANDB_", "SGLANG_HOST_IP")
    return {**{name: value for name, value in os.environ.items() if not name.startswith(ours)}, **more}


@contextmanager
def background(command, log, **environment):
    """Starts a process in a group of its own, and ends it and its children whatever the test does."""
    with log.open("a") as file:
        process = psutil.Popen(
            command,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=user_environment(**environment),
            cwd=tiny.ROOT,
            start_new_session=True,
        )
    process.log = log
    try:
        yield process
    finally:
        kill_all([process, *descendants(process)] if process.poll() is None else [])
        process.wait()  # a killed process holds its locks until its last thread has gone


def descendants(process):
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_all(processes):
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def actors_of(process, name):
    """The processes under `process` that hold an actor of this class."""
    found = []
    for child in descendants(process):
        try:
            if "".join(child.cmdline()[:1]).startswith(f"ray::{name}"):
                found.append(child)
        except psutil.NoSuchProcess:
            continue
    return found


def wait_until(condition, seconds=180, pause=0.01, process=None):
    """The wait fails as soon as `process` ends, if you name the one from `background` that it depends on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if process is not None and process.poll() is not None:
            assert condition(), f"the process ended with status {process.poll()}: {process.log.read_text()[-3000:]}"
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


def steps_logged(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def metrics(folder, *keys):
    return [[row[key] for key in keys] for row in tiny.read_lines(folder / "metrics.jsonl")]


def stopped_copy(run, folder, last_step=6):
    shutil.copytree(run, folder)
    shutil.rmtree(folder / "checkpoints" / f"step-{last_step:08d}")
    return folder


def final_weights(folder):
    return load_file(max((folder / "checkpoints").glob("step-*")) / "weights.safetensors")


def assert_same_run(ours, theirs, tolerance=0.0):
    """The same steps, samples, rates, losses and weights: bit for bit, unless a tolerance is given."""
    exact = ("step", "stage", "tokens", "learning_rate", "skipped")
    assert metrics(ours, *exact) == metrics(theirs, *exact)
    assert_close(
        metrics(ours, "loss", "gradient_norm"), metrics(theirs, "loss", "gradient_norm"), atol=tolerance, rtol=tolerance
    )
    assert_close(final_weights(ours), final_weights(theirs), atol=tolerance, rtol=0)


@contextmanager
def writes_fail_past(size):
    """The kernel refuses the write part-way, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
