"""Each command of blockdraft as a function.

    import blockdraft

    result = blockdraft.train({"target.path": "my-model", "data.path": "chats.jsonl"})
    print(result.summary["accept_length"], result.output_dir / "draft")

Keys are those of the command line, dotted or nested. A command runs in a process of its own, so it leaves the caller's
environment, signal handlers, imports and Ray connection as they were. If the caller is connected to Ray, the command
joins that cluster.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["Result", "UserError", "bench", "build", "eval", "export", "plan", "prepare", "regenerate", "train"]
__version__ = "0.1.0"

_ROOT = Path(__file__).resolve().parent
_PACKAGES = ("actors", "conf", "jobs", "pipeline")
_STOPPED = 130

_Settings = Mapping[str, Any] | None
_Folder = str | os.PathLike[str] | None


class UserError(Exception):
    """Something that you can put right. The message names the cause and the cure."""


@dataclass(frozen=True)
class Result:
    output_dir: Path
    summary: dict[str, Any]


def build(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Go from a model and prompts to a measured drafter in `output_dir/draft`."""
    return _call("build", settings, config_dir)


def plan(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Choose settings for the target and the GPUs, and estimate memory and hours."""
    return _call("plan", settings, config_dir)


def train(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Train a drafter, export it to `output_dir/draft`, and measure it."""
    return _call("train", settings, config_dir)


def eval(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Measure `draft` by real speculative decoding."""
    return _call("eval", settings, config_dir)


def prepare(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Tokenise the data, and show what training would use."""
    return _call("prepare", settings, config_dir)


def regenerate(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Have the target answer the prompts, into `output_dir/data.jsonl`."""
    return _call("regenerate", settings, config_dir)


def export(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Turn `checkpoint` or `draft` into a folder that an engine serves."""
    return _call("export", settings, config_dir)


def bench(settings: _Settings = None, *, config_dir: _Folder = None) -> Result:
    """Time the training step against a dense baseline."""
    return _call("bench", settings, config_dir)


def _call(command: str, settings: _Settings, config_dir: _Folder) -> Result:
    """Run the command in a child process, whose side of this is `jobs.launch.call`."""
    if not isinstance(settings, Mapping | None):
        raise UserError(f"blockdraft.{command} takes a dict, such as {{'target.path': 'my-model'}}.")
    request = {"command": command, "settings": dict(settings or {}), "config_dir": config_dir}
    line = json.dumps(request, default=_as_json)
    with tempfile.TemporaryDirectory() as scratch:
        outcome_file = Path(scratch) / "outcome.json"
        status = _follow_child(line, {**os.environ, **_callers_cluster(), "BLOCKDRAFT_OUTCOME_FILE": str(outcome_file)})
        outcome = json.loads(outcome_file.read_text(encoding="utf-8")) if outcome_file.exists() else {}
    if "summary" in outcome:
        return Result(Path(outcome["output_dir"]), outcome["summary"])
    if "error" in outcome:
        raise UserError(outcome["error"])
    if status == _STOPPED:
        raise KeyboardInterrupt
    raise RuntimeError(f"blockdraft {command} ended with status {status}. Its output is above.")


def _follow_child(request: str, environment: dict[str, str]) -> int:
    """Show the child's output as ours, which in a notebook is not the process's, and return its exit status."""
    # The request goes through a pipe, where other users cannot read its secrets. The child stops once that closes.
    child = subprocess.Popen(
        [sys.executable, "-P", "-u", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
        start_new_session=True,  # or Ctrl-C would reach it twice, and twice means "without a checkpoint"
    )
    assert child.stdin is not None and child.stdout is not None
    interrupted = False
    with child:
        print(request, file=child.stdin, flush=True)
        while True:
            try:
                for line in child.stdout:
                    print(line, end="", flush=True)
                child.wait()
                break
            except KeyboardInterrupt:
                interrupted = True
                child.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return child.returncode


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise UserError(f"A setting is a {type(value).__name__}. Give text, paths, numbers, lists or dicts.")


def _callers_cluster() -> dict[str, str]:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return {}
    return {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def _hides_our_packages(entry: str) -> bool:
    """Tell whether this entry of the import path is someone's project, with a `pipeline.py` or the like."""
    folder = Path(entry)
    if (folder / "actors" / "sglang_models").is_dir():  # a copy of blockdraft, as `ray job submit` makes
        return False
    return any((folder / name).is_dir() or (folder / f"{name}.py").is_file() for name in _PACKAGES)


def _use_own_packages() -> None:
    """Move such projects behind us on the import path, which child processes inherit."""
    projects = [entry for entry in sys.path if _hides_our_packages(entry)]
    others = [entry for entry in sys.path if entry not in projects]
    sys.path[:] = dict.fromkeys([*others, str(_ROOT), *projects])


def _set_up_worker() -> None:
    """Import our packages in a new Ray worker, before Ray puts the driver's working directory in front of them."""
    _use_own_packages()
    for name in _PACKAGES:
        __import__(name)


def _listen_for_signals() -> None:
    from actors.runtime.interrupts import stop_at_once_on_signals

    stop_at_once_on_signals()


def _main() -> None:
    """Run the console script."""
    _use_own_packages()
    try:
        _listen_for_signals()
        from jobs.launch.cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Serving needs none of blockdraft's dependencies, but its commands do. Run pip install .")
    main()


if __name__ == "__main__":
    _use_own_packages()
    _listen_for_signals()
    from jobs.launch.call import answer_call

    answer_call()
