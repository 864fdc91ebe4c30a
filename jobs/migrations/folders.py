"""Folders of the first release, which do not say who their owners are."""

import re
from pathlib import Path

from pipeline.files import object_in
from pipeline.serving.folder import is_our_export

LONGEST_SUMMARY = 2**24  # bytes
# Files that it never wrote, so that they are the user's in such a folder.
NOT_YET_WRITTEN = (("prepare", "preview.jsonl"), ("eval", "report.html"))


def is_written_by(command: str, folder: Path) -> bool:
    """Tell a command's folder by its content."""
    match command:
        case "train":
            has_id = re.fullmatch(rb"[0-9a-f]{12}", _start_of(folder / ".run-id", 64))
            return bool(has_id) or any(
                _has_keys(file, "sha256", "state") for file in folder.glob("checkpoints/*/state.json")
            )
        case "eval":
            return _has_keys(folder / "summary.json", "accept_length", "batched", "sets")
        case "prepare":
            return _has_keys(folder / "summary.json", "fingerprint", "supervised_tokens")
        case "regenerate":
            return _start_of(folder / ".journal.jsonl", 64).startswith(b'{"format": ')
        case "bench":
            return _has_keys(folder / "bench.json", "head_speedup", "parts")
    return command == "export" and is_our_export(folder)


def _start_of(file: Path, length: int) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.read(length)


def _has_keys(file: Path, *keys: str) -> bool:
    return object_in(_start_of(file, LONGEST_SUMMARY)).keys() >= set(keys)
