"""Tokenised data on disk, memory-mapped, and rebuilt whenever anything that it depends on changes."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pipeline.blocks import Bools, Ints, spans_in
from pipeline.data.conversations.joining import Digests
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import Tally
from pipeline.data.tokenise import Tokenised, Tokeniser
from pipeline.files import PRIVATE_FILE, PRIVATE_FOLDER, digest, file_digest, sync, write_json

FORMAT_VERSION = 2
MASK_RULES = 3  # raise it whenever a record may give other tokens or masks than before
COUNTED_AT_ONCE = 2**24
FILES = ("tokens.bin", "supervised.bin", "index.bin", "skipped.jsonl", "conversations.bin")
TOTALS = ("samples", "tokens", "supervised_tokens", "truncated", "reasoning_left_out", "repeated_replies")


class Prepared:
    """A folder of samples. index.bin holds, for each, where its tokens end and which kept record it came from."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        self.tally = Tally(**self.summary["tally"])
        self._ends = self.records = np.zeros(0, np.int64)
        if self.summary["samples"]:
            self._tokens = np.memmap(folder / "tokens.bin", "<i4", "r", shape=self.summary["tokens"])
            self._supervised = np.memmap(folder / "supervised.bin", bool, "r", shape=self.summary["tokens"])
            index = np.asarray(np.memmap(folder / "index.bin", "<i8", "r", shape=(len(self), 2)))
            self._ends = index[:, 0]
            self.records = index[:, 1]  # the kept record that each sample came from

    def __len__(self) -> int:
        return self.summary["samples"]

    def __getitem__(self, number: int) -> tuple[Ints, Bools]:
        span = self._span(number)
        return np.array(self._tokens[span], np.int64), np.array(self._supervised[span])

    def token_bytes(self, number: int) -> bytes:
        return self._tokens[self._span(number)].tobytes()

    def _span(self, number: int) -> slice:
        return slice(self._ends[number - 1] if number else 0, self._ends[number])

    @cached_property
    def conversations(self) -> Digests:
        """The label of each sample's conversation, or 0 where its record was not joined."""
        file = self.folder / "conversations.bin"
        return np.fromfile(file, "<u8") if file.exists() else np.zeros(len(self), np.uint64)

    def lengths(self) -> Ints:
        return np.diff(self._ends, prepend=0)

    def supervised_spans(self) -> tuple[Ints, Ints, Ints]:
        """Return each run of supervised tokens: its sample, and where in that it starts and stops."""
        starts = self._ends - self.lengths()
        found = [np.zeros((0, 2), np.int64)]
        firsts = np.flatnonzero(np.diff(starts // COUNTED_AT_ONCE, prepend=-1))
        for first, stop in pairwise([*firsts, len(self)]):
            # A gap after each sample keeps its last run from going on into the next.
            ends = self._ends[first:stop] - starts[first]
            spans = spans_in(np.insert(self._supervised[starts[first] : self._ends[stop - 1]], ends, False))
            gaps = np.searchsorted(ends + np.arange(len(ends)), spans[:, :1])
            found.append(spans - gaps + starts[first])
        begins, stops = np.concatenate(found).T
        samples = np.searchsorted(self._ends, begins, "right")
        return samples, begins - starts[samples], stops - starts[samples]

    def supervised_counts(self, vocab_size: int) -> Ints:
        """Count how often each token is trained on."""
        counts = np.zeros(vocab_size, np.int64)
        for start in range(0, self.summary["tokens"], COUNTED_AT_ONCE):
            span = slice(start, start + COUNTED_AT_ONCE)
            counts += np.bincount(self._tokens[span][self._supervised[span]], minlength=vocab_size)
        return counts


def supervised_counts(prepared: list[Prepared], vocab_size: int, used: list[Ints] | None = None) -> Ints:
    """Count over all sources: over all their samples, or over those in `used`, which leaves out a few."""
    counts = np.sum([samples.supervised_counts(vocab_size) for samples in prepared], 0)
    for samples, own in zip(prepared, used or (), strict=False):
        for number in np.setdiff1d(np.arange(len(samples)), own):
            ids, supervised = samples[int(number)]
            np.subtract.at(counts, ids[supervised], 1)
    return counts


def prepare(sources: Sequence[Source], tokeniser: Tokeniser, cache: Path) -> list[Prepared]:
    """Return each source's samples, from the cache if they are there. A conversation may span several sources."""
    chat, rules = tokeniser.chat, tokeniser.rules
    deciding = {**asdict(rules), "date": rules.date if chat.is_dated else None}
    inputs = [chat.fingerprint(), tokeniser.target.part_separator, *(source.fingerprint() for source in sources)]
    key = digest([FORMAT_VERSION, MASK_RULES, inputs, deciding])
    folders = [cache / f"{key[:24]}-{number}" for number in range(len(sources))]
    cache.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    with FileLock(cache / f"{key[:24]}.lock"):
        with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):  # absent, cut short, or damaged
            return [open_prepared(folder) for folder in folders]
        every_record = (record for source in sources for record in source.records(rules.columns))
        members = iter(tokeniser.join(every_record) if rules.joined else ())
        for source, folder in zip(sources, folders, strict=True):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(PRIVATE_FOLDER)
            for name in (*FILES, "summary.json"):
                (folder / name).touch(PRIVATE_FILE)
            _write(folder, tokeniser.tokenise(source.records(rules.columns), members))
        return [Prepared(folder) for folder in folders]


def _checksum(folder: Path, summary: dict[str, Any]) -> str:
    rest = {name: value for name, value in summary.items() if name != "checksum"}
    return digest([rest, [file_digest(folder / name) for name in FILES if (folder / name).exists()]])


def open_prepared(folder: Path) -> Prepared:
    """Raise ValueError if the folder has changed since it was written."""
    prepared = Prepared(folder)
    if prepared.summary["checksum"] != _checksum(folder, prepared.summary):
        raise ValueError("the files do not match their checksum")
    return prepared


def _write(folder: Path, records: Iterable[Tokenised]) -> None:
    tally = Tally()
    fingerprint = hashlib.sha256()
    totals = dict.fromkeys(TOTALS, 0)
    with ExitStack() as stack:
        tokens, supervised, index, skipped, labels = (stack.enter_context((folder / name).open("wb")) for name in FILES)
        for record in records:
            if record.skip_reason:
                tally.skip(record.where, record.skip_reason)
                skipped.write(json.dumps({"where": record.where, "reason": record.skip_reason}).encode() + b"\n")
                continue
            for ids, mask in record.samples:
                totals["samples"] += 1
                totals["tokens"] += len(ids)
                totals["supervised_tokens"] += int(mask.sum())
                stored = ids.astype("<i4").tobytes()
                tokens.write(stored)
                supervised.write(mask.tobytes())
                index.write(np.array([totals["tokens"], tally.kept], "<i8").tobytes())
                labels.write((record.conversation or 0).to_bytes(8, "little"))
                fingerprint.update(len(ids).to_bytes(8, "little") + stored + mask.tobytes())
            totals["truncated"] += record.truncated
            totals["reasoning_left_out"] += record.lost_reasoning
            totals["repeated_replies"] += record.repeated_replies
            tally.keep(record.refusable)
    for name in FILES:
        sync(folder / name)
    summary = {"format": FORMAT_VERSION, **totals, "fingerprint": fingerprint.hexdigest(), "tally": asdict(tally)}
    write_json(folder / "summary.json", {**summary, "checksum": _checksum(folder, summary)})
