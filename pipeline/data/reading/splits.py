"""A data set's folder may hold several splits, told apart by the names of its files and folders."""

import re
from pathlib import PurePath

from pipeline.errors import require

SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def _is_named(name: str, split: str) -> bool:
    words = next((words for words in SPELLINGS.values() if split in words), (re.escape(split),))
    return re.search(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", name.lower()) is not None


def _split_of(name: PurePath) -> str | None:
    """Go by the innermost name that says, so that `training-data/test.jsonl` is a test file."""
    return next((split for part in reversed(name.parts) for split in SPELLINGS if _is_named(part, split)), None)


def files_of_split(folder: str, files: list[PurePath], split: str | None, key: str) -> list[PurePath]:
    """Return all files, unless they are named for several splits. Without a `split`, the one to measure on is meant."""
    splits = {file: _split_of(file) for file in files}
    present = [name for name in SPELLINGS if name in splits.values()]
    if len(present) < 2:
        return files
    wanted = (split or present[-1]).lower()
    usual = next((name for name, words in SPELLINGS.items() if wanted in words), None)
    if usual is None:
        chosen = [file for file in files if _is_named(str(file), wanted)]
    else:
        chosen = [file for file in files if splits[file] == usual]
    require(
        chosen,
        f"{key}: {folder} holds the splits {', '.join(present)}, and none named {split}. "
        "Set data.split to one of them, or give the files by a glob.",
    )
    return chosen
