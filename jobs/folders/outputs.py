"""What each command writes, and how its folder is told by its content where no record of the owner lies in it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from actors.trainer_group import MARKER, RENDEZVOUS
from pipeline.files import object_in
from pipeline.serving.folder import is_our_export

RUN_ID = ".run-id"
HELD_OUT_ANSWERS = ".held-out-answers.json"
JOURNAL = ".journal.jsonl"
ANSWERS = "data.jsonl"
PLAN = "plan.json"
RECIPE = "recipe.yaml"
LONGEST_SUMMARY = 2**24  # bytes
LONGEST_HEADER = 2**16


@dataclass(frozen=True)
class Outputs:
    replaced: tuple[str, ...]  # files that are written whole, so that a later change to one is the user's
    growing: tuple[str, ...]  # patterns of what the command adds to, or guards by itself
    recognise: Callable[[Path], bool]
    shared: tuple[str, ...] = ()  # folders in which it only ever makes new files
    recent: tuple[str, ...] = ()  # files that it has never written without a record of the owner

    def present(self, folder: Path) -> list[str]:
        """List what lies in the folder under these names."""
        patterns = (*self.replaced, *self.growing)
        literal = [name for name in patterns if os.path.lexists(folder / name)]
        matches = [path for pattern in patterns if "*" in pattern for path in sorted(folder.glob(pattern))]
        return literal + [str(path.relative_to(folder)) for path in matches]

    def covers(self, name: Path) -> bool:
        """Tell whether the command writes this path, given from its folder, or a folder above it."""
        patterns = (*self.replaced, *self.growing)
        return any(fnmatch(str(part), pattern) for part in (name, *name.parents) for pattern in patterns)


def _start_of(file: Path, length: int) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.read(length)


def _has_keys(file: Path, *keys: str) -> bool:
    return object_in(_start_of(file, LONGEST_SUMMARY)).keys() >= set(keys)


def _is_run(folder: Path) -> bool:
    has_id = re.fullmatch(rb"[0-9a-f]{12}", _start_of(folder / RUN_ID, 64))
    return bool(has_id) or any(_has_keys(file, "sha256", "state") for file in folder.glob("checkpoints/*/state.json"))


def _has_journal(folder: Path) -> bool:
    return _start_of(folder / JOURNAL, 64).startswith(b'{"format": ')


def has_begun(folder: Path) -> bool:
    """Tell whether a build in this folder has an answer, which follows its journal's first line."""
    return _has_journal(folder) and bool(_start_of(folder / JOURNAL, LONGEST_HEADER).partition(b"\n")[2])


OUTPUTS = {
    "build": Outputs(replaced=(), growing=(), recognise=lambda folder: False),  # each phase owns what it writes
    "plan": Outputs(replaced=(PLAN, RECIPE), growing=(), recognise=lambda folder: False),
    "train": Outputs(
        replaced=(
            *("draft/config.json", "draft/model.safetensors"),
            *("summary.json", "report.html", "eval/summary.json", "eval/generations.jsonl"),
        ),
        growing=(
            *("draft/*", "metrics.jsonl", "eval/history.jsonl", HELD_OUT_ANSWERS),
            *("checkpoints/step-*", "checkpoints/best", "checkpoints/.writing", RUN_ID, MARKER, RENDEZVOUS),
        ),
        recognise=_is_run,
        shared=("draft", "eval", "checkpoints", "logs", "wandb"),
    ),
    "eval": Outputs(
        replaced=("summary.json", "generations.jsonl"),
        growing=(),
        recognise=lambda folder: _has_keys(folder / "summary.json", "accept_length", "batched", "sets"),
        shared=("logs",),
    ),
    "prepare": Outputs(
        replaced=("summary.json", "skipped.jsonl", "preview.jsonl"),
        growing=(),
        recognise=lambda folder: _has_keys(folder / "summary.json", "fingerprint", "supervised_tokens"),
        recent=("preview.jsonl",),
    ),
    "regenerate": Outputs(replaced=(ANSWERS,), growing=(JOURNAL,), recognise=_has_journal, shared=("logs",)),
    "export": Outputs(replaced=("config.json", "model.safetensors"), growing=("README.md",), recognise=is_our_export),
    "bench": Outputs(
        replaced=("bench.json",),
        growing=(),
        recognise=lambda folder: _has_keys(folder / "bench.json", "head_speedup", "parts"),
    ),
}
