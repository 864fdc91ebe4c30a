"""Whatever phase a command is in, a signal, a slow Ray, a lost connection or a long wait is told in plain words."""

import errno
import os
import re
import signal
import socket
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest

from actors.engines.process import free_port
from jobs.launch import cli, running
from jobs.reporting import console
from pipeline.errors import UserError
from tests import runs, tiny


def child_with(text):
    def found(job):
        for child in runs.descendants(job):
            with suppress(psutil.NoSuchProcess):
                if text in " ".join(child.cmdline()):
                    return True
        return False

    return found


def is_importing(job):
    return any("libtorch" in region.path for region in job.memory_maps())


def is_answering(job):
    return "records answered" in job.log.read_text()


def ctrl_c(job):
    os.killpg(job.pid, signal.SIGINT)


def ended(job, seen):
    """Wait for the job, and return its status and all that it has left running."""
    runs.wait_until(lambda: seen.update(runs.descendants(job)) or job.poll() is not None, 60)
    with suppress(AssertionError):
        runs.wait_until(lambda: not any(map(runs.alive, seen)), 3)
    left = [child.cmdline() for child in seen if runs.alive(child)]
    runs.kill_all(seen)
    return job.wait(), left


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "phase", "stop"),
    [
        ("eval", is_importing, psutil.Process.terminate),
        ("prepare", child_with("spawn_main"), ctrl_c),
        ("regenerate", child_with("agent"), psutil.Process.terminate),  # Ray is half started
        ("regenerate", is_answering, psutil.Process.terminate),
    ],
    ids=["imports", "tokenising", "ray", "answering"],
)
def test_a_signal_stops_a_command_with_one_word_and_leaves_no_process(command, phase, stop, tmp_path):
    data = tiny.write_lines(tmp_path / "chats.jsonl", tiny.chat_records(9000 if command == "prepare" else 900))
    own = ["data.workers=2"] if command == "prepare" else []
    with runs.background(runs.command_line(command, tmp_path / "run", data, *own), tmp_path / "log") as job:
        runs.wait_until(lambda: phase(job), process=job)
        seen = set(runs.descendants(job))
        stop(job)
        assert ended(job, seen) == (130, []), job.log.read_text()
    shown = job.log.read_text()
    assert shown.endswith("Stopped.\n") and not re.search("Traceback|Warning|Exception|SIGTERM", shown), shown


DEAF = """
import subprocess, time
from actors.runtime import interrupts
interrupts.CLEAN_UP_SECONDS = 0.3
with interrupts.interruptible():
    subprocess.Popen(["sleep", "100"])
    try:
        time.sleep(100)
    finally:
        time.sleep(100)
"""


def test_a_command_that_cannot_clean_up_is_stopped_all_the_same(tmp_path):
    with runs.background([sys.executable, "-c", DEAF], tmp_path / "log") as job:
        seen = set(runs.wait_until(lambda: runs.descendants(job), process=job))
        job.terminate()
        assert ended(job, seen) == (130, [])
    assert job.log.read_text() == "Stopped.\n"


@pytest.mark.system
def test_a_ray_that_does_not_start_in_time_is_one_message(tmp_path):
    command = runs.command_line("regenerate", tmp_path / "run", tiny.GOLDEN / "prompts.jsonl")
    with runs.background(command, tmp_path / "log", RAY_gcs_server_port_wait_time_s="0") as job:
        assert ended(job, set()) == (1, [])
    (line,) = [line for line in job.log.read_text().splitlines() if not line.startswith("Still running")]
    assert line.startswith("Ray did not start (")


def test_a_log_is_never_silent_for_long(monkeypatch, capsys):
    assert console.SILENT_SECONDS < 30
    monkeypatch.setattr(console, "SILENT_SECONDS", 0.1)
    shown = []

    def wait_for_two_lines(*arguments):
        runs.wait_until(lambda: shown.extend(capsys.readouterr().out.splitlines()) or len(shown) > 1, 20)

    monkeypatch.setattr(running, "carry_out", wait_for_two_lines)
    cli.run("eval", [])
    assert all(line.startswith("Still running, after 0:00:") for line in shown)
    monkeypatch.setattr(running, "carry_out", lambda *arguments: time.sleep(0.3))
    capsys.readouterr()
    cli.run("eval", ["--cfg", "job"])
    assert capsys.readouterr().out == ""


def passed_off_as_a_file(port):
    try:
        socket.create_connection(("127.0.0.1", port))
    except OSError as error:
        raise FileNotFoundError("chats.jsonl") from error


def raising(error):
    def fail(port):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (
            lambda port: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}"),
            "refused",
        ),
        (passed_off_as_a_file, "refused"),
        (raising(TimeoutError("timed out")), "timed out"),
        (raising(OSError(errno.ENETUNREACH, "Network is unreachable")), "unreachable"),
        (raising(OSError(errno.ENOSPC, "No space left on device")), None),
    ],
)
def test_a_lost_connection_is_not_blamed_on_the_disk(fail, message, monkeypatch):
    monkeypatch.setattr(running, "carry_out", lambda *arguments: fail(free_port()))
    expected = rf"^A connection failed \(.*{message}.*Check the network" if message else "permissions and the disk"
    with pytest.raises(UserError, match=expected):
        cli.run("eval", [])
