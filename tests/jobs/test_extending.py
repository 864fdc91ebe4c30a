"""The examples of docs/extending.md, put into a copy of the project as the page says."""

import re
import shutil
import subprocess
import sys

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.system


def copy_with_example(word, tmp_path):
    """Return the files of the page that have this word in their names, and a function that runs commands there."""
    for name in ("actors", "conf", "jobs", "pipeline", "tests"):
        shutil.copytree(tiny.ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("blockdraft.py", "pyproject.toml"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    page = (tiny.ROOT / "docs/extending.md").read_text()
    files = re.findall(rf"`([\w/]*{word}[\w/]*\.\w+)`.*:\n\n```\w+\n((?s:.*?))```", page)
    for name, text in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def call(*command):
        result = subprocess.run(command, cwd=tmp_path, env=runs.user_environment(), capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return files, call


def test_the_pages_engine_is_one_folder_and_is_found_without_heavy_imports(tmp_path):
    files, call = copy_with_example("swift", tmp_path)
    assert len(files) == 1
    (tmp_path / "actors/engines/swift/__init__.py").touch()
    program = """
import sys
from actors.engines.registry import ENGINES, SERVERS, refusals, serve_commands
assert not {"numpy", "ray", "torch", "transformers"} & set(sys.modules)
assert (list(ENGINES), list(SERVERS)) == (["transformers", "sglang", "vllm"], ["sglang", "vllm", "llamacpp", "swift"])

from tests.pipeline.test_serving import pair_of
assert serve_commands(pair_of("dspark", target_path="big"), "small")["Swift"] == "swift serve big --markov small"
assert refusals(pair_of("dfly"))["Swift"] == "It does not know dfly drafters."
"""
    call(sys.executable, "-c", program)


def test_the_pages_setting_is_one_line_and_a_run_keeps_it(chats, tmp_path):
    _, call = copy_with_example("no file", tmp_path)
    (line,) = re.findall(r"    patience: .*\n", (tiny.ROOT / "docs/extending.md").read_text())
    schema = tmp_path / "jobs/config/schema.py"
    text = schema.read_text().replace("class TrainSettings:\n", f"class TrainSettings:\n{line}")
    schema.write_text(text.replace("DECIDING = (\n", 'DECIDING = (\n    "train.patience",\n'))
    program = f"""
from tests import runs
runs.cli.run("train", ["--help", "--all"])
run = runs.opened_run(*runs.arguments("train", "run", {str(chats)!r}, "train.patience=5"))
assert run.job.settings.train.patience == run.record.settings["train.patience"] == 5
"""
    assert "train.patience=3 " in call(sys.executable, "-c", program)


def test_the_pages_drafter_is_two_files_and_decodes_as_it_trains(chats, tmp_path):
    files, call = copy_with_example("echo", tmp_path)
    assert len(files) == 2
    assert "3 passed" in call(sys.executable, "-m", "pytest", "tests/pipeline/test_drafter_contract.py", "-k", "echo")
    shown = call(*runs.command_line("train", "run", chats, "drafter=echo", "drafter.echo_rank=4", "eval.prompts=2"))
    assert runs.summary(tmp_path / "run" / "eval")["identical_to_plain"]
    assert '"echo_rank": 4' in (tmp_path / "run" / "draft" / "config.json").read_text()
    assert "launch_server" not in shown  # no engine knows it
