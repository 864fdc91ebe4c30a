"""Tokenised data on disk, memory-mapped, and rebuilt whenever anything that it depends on changes."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pipeline.blocks import Bools, Ints
from pipeline.data.chat import ChatFormat
from pipeline.data.sources import Source
from pipeline.data.tally import Tally
from pipeline.data.tokenise import Tokenised, TokenRules, tokenise
from pipeline.files import digest, sync, write_json
from pipeline.target.spec import TargetSpec

FORMAT_VERSION = 1
FILES = ("tokens.bin", "supervised.bin", "index.bin", "skipped.jsonl")


class Prepared:
    """A folder of samples. `index` holds, for each, where its tokens end and which kept row it came from."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        self.tally = Tally(**self.summary["tally"])
        if self.summary["samples"]:
            self._tokens = np.memmap(folder / "tokens.bin", "<i4", "r", shape=self.summary["tokens"])
            self._supervised = np.memmap(folder / "supervised.bin", bool, "r", shape=self.summary["tokens"])
            self.index = np.memmap(folder / "index.bin", "<i8", "r", shape=(len(self), 2))

    def __len__(self) -> int:
        return self.summary["samples"]

    def __getitem__(self, number: int) -> tuple[Ints, Bools]:
        span = slice(self.index[number - 1, 0] if number else 0, self.index[number, 0])
        return np.array(self._tokens[span], np.int64), np.array(self._supervised[span])

    def lengths(self) -> Ints:
        return np.diff(self.index[:, 0], prepend=0)


def prepare(
    source: Source,
    target: TargetSpec,
    rules: TokenRules,
    cache: Path,
    workers: int = 1,
) -> Prepared:
    """The source's samples, from the cache if they are there."""
    chat = ChatFormat(target, rules.template_options)
    key = digest([FORMAT_VERSION, source.fingerprint(), chat.fingerprint(), asdict(rules)])[:24]
    folder = cache / key
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{key}.lock"):
        try:
            return Prepared(folder)
        except (OSError, ValueError):  # absent, interrupted before its summary was written, or cut short since
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        _write(folder, tokenise(source.records(rules.columns), target, rules, workers))
        return Prepared(folder)


def _write(folder: Path, rows: Iterable[Tokenised]) -> None:
    tally, fingerprint = Tally(), hashlib.sha256()
    totals = dict.fromkeys(("samples", "tokens", "supervised_tokens", "truncated"), 0)
    with ExitStack() as stack:
        tokens, supervised, index, skipped = (stack.enter_context((folder / name).open("wb")) for name in FILES)
        for row in rows:
            if row.skip_reason:
                tally.skip(row.where, row.skip_reason)
                skipped.write(json.dumps({"where": row.where, "reason": row.skip_reason}).encode() + b"\n")
                continue
            for ids, mask in row.samples:
                totals["samples"] += 1
                totals["tokens"] += len(ids)
                totals["supervised_tokens"] += int(mask.sum())
                stored = ids.astype("<i4").tobytes()
                tokens.write(stored)
                supervised.write(mask.tobytes())
                index.write(np.array([totals["tokens"], tally.kept], "<i8").tobytes())
                fingerprint.update(len(ids).to_bytes(8, "little") + stored + mask.tobytes())
            totals["truncated"] += row.truncated
            tally.kept += 1
    for name in FILES:
        sync(folder / name)
    summary = {"format": FORMAT_VERSION, **totals, "fingerprint": fingerprint.hexdigest(), "tally": asdict(tally)}
    write_json(folder / "summary.json", summary)
