"""The example of docs/extending.md, put into a copy of the project as the page says."""

import re
import shutil
import subprocess
import sys

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.system


def test_the_pages_drafter_is_two_files_and_decodes_as_it_trains(chats, tmp_path):
    for name in ("actors", "conf", "jobs", "pipeline", "tests"):
        shutil.copytree(tiny.ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("blockdraft.py", "pyproject.toml"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    files = re.findall(
        r"`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)```", (tiny.ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    files = [(name, text) for name, text in files if "echo" in name]
    assert len(files) == 2
    for name, text in files:
        (tmp_path / name).write_text(text)

    def call(*command):
        result = subprocess.run(command, cwd=tmp_path, env=runs.user_environment(), capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    assert "3 passed" in call(sys.executable, "-m", "pytest", "tests/pipeline/test_drafter_contract.py", "-k", "echo")
    shown = call(*runs.command_line("train", "run", chats, "drafter=echo", "drafter.echo_rank=4", "eval.prompts=2"))
    assert runs.summary(tmp_path / "run" / "eval")["identical_to_plain"]
    assert '"echo_rank": 4' in (tmp_path / "run" / "draft" / "config.json").read_text()
    assert "launch_server" not in shown  # no engine knows it
