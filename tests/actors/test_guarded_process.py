"""A server's processes end with whoever started them. tests/sglang and tests/vllm time the real servers."""

import os
import sys

import psutil

from actors.engines.process import GuardedProcess
from tests import runs

# A process with a child, and with one that it has lost.
FAMILY = ["sh", "-c", '(sleep 600 & echo $! >>"$0"); sleep 600 & echo $! >>"$0"; echo $$ >>"$0"; wait']
OWNER = """
import os, signal, sys
from actors.engines.process import GuardedProcess
kept = GuardedProcess(sys.argv[2:], dict(os.environ), sys.argv[1])
signal.pause()
"""


def family_in(file):
    runs.wait_until(lambda: file.exists() and len(file.read_text().split()) == 3)
    return [psutil.Process(int(number)) for number in file.read_text().split()]


def test_all_its_processes_have_gone_when_it_has_stopped(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    guarded = GuardedProcess([*FAMILY, tmp_path / "ids"], dict(os.environ), scratch)
    family = family_in(tmp_path / "ids")
    assert guarded.ending() is None
    family[-1].kill()
    assert runs.wait_until(guarded.ending) == "was killed by SIGKILL"
    guarded.stop()
    assert not any(map(runs.alive, family))
    assert not scratch.exists()


def test_they_go_when_their_owner_is_killed(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with runs.background([sys.executable, "-c", OWNER, scratch, *FAMILY, tmp_path / "ids"], tmp_path / "log") as owner:
        family = family_in(tmp_path / "ids")
        owner.kill()
        runs.wait_until(lambda: not any(map(runs.alive, family)), 30)
    assert not scratch.exists()
