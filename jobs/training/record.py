"""A run's record: its identity and its tokenised data. It is written once, and a resume derives nothing again."""

import json
import shutil
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from jobs.config.keeping import KeptSettings
from jobs.config.values import Values
from jobs.folders.outputs import RECORD
from jobs.inputs.sources import skipped_by_reason
from jobs.reporting.data_use import DataUse
from jobs.resolving.job import DataSize, Identity, Rows
from pipeline.blocks import Ints
from pipeline.data.prepared import Prepared, open_prepared, supervised_counts
from pipeline.data.sampling.replies import Replies, replies_in
from pipeline.data.sampling.split import Measured, Split, are_trained_on
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.files import digest, replacing, write_json
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState

FORMAT_VERSION = 1
FILE = "record.json"


@dataclass(frozen=True)
class TrainingData:
    prepared: list[Prepared]  # for each source
    split: Split
    sources: str  # a digest of the files that were read
    unanswered: dict[str, int] = field(default_factory=dict)  # the prompts that a build skipped, by reason
    by_reply: bool = True  # or a chat's sample is drawn whole, as the releases did

    @cached_property
    def replies(self) -> list[Replies]:
        return [replies_in(*own, self.by_reply) for own in zip(self.prepared, self.split.used, strict=True)]

    @property
    def held_out_samples(self) -> int:
        return sum(map(len, self.prepared)) - sum(map(len, self.split.used))

    def size(self, drafter: DrafterConfig) -> DataSize:
        rows = np.concatenate([own.rows(drafter.reach) for own in self.replies])
        sessions = np.concatenate([own.session_rows(drafter.reach) for own in self.replies])
        kept = Rows(int(rows.max()), float(rows.mean()), int(sessions.max(initial=0)), int(sessions.sum()))
        return DataSize(len(rows), max(int(own.lengths().max(initial=0)) for own in self.prepared), kept)

    @property
    def fingerprint(self) -> str:
        return tokens_fingerprint(self.prepared)

    @property
    def use(self) -> DataUse:
        reasons = Counter(self.unanswered) + Counter(skipped_by_reason(own.tally for own in self.prepared))
        return DataUse(
            kept=sum(own.tally.kept for own in self.prepared),
            skipped=reasons.total(),
            skipped_by_reason=dict(reasons.most_common()),
            truncated=sum(own.summary["truncated"] for own in self.prepared),
        )

    def are_trained_on(self, prompts: list[Measured]) -> list[bool]:
        return are_trained_on(prompts, self.prepared, self.split.used)

    def token_counts(self, target: TargetSpec) -> Ints:
        """Count each token in the answers that are trained on."""
        return supervised_counts(self.prepared, target.vocab_size, self.split.used)


def tokens_fingerprint(prepared: list[Prepared]) -> str:
    return digest([own.summary["fingerprint"] for own in prepared])[:16]


@dataclass(frozen=True)
class RunRecord:
    beginning: RunState  # at step 0
    settings: Values  # those that decide the result
    choices: dict[str, str] | None
    frequent_tokens: list[int] | None
    data: TrainingData

    @property
    def identity(self) -> Identity:
        config = self.beginning.config
        return Identity(config, self.beginning.identity["train.steps"], self.data.size(config))

    @property
    def kept(self) -> KeptSettings:
        config = self.beginning.config
        derived = {**self.beginning.identity, "drafter.kind": config.kind, "drafter.layers": len(config.layer_types)}
        return KeptSettings(self.settings, self.choices, derived)


def write_record(record: RunRecord, run: Path) -> None:
    """Write the record with a copy of the data, since the cache may be emptied and does not move with the run."""
    folder = run / RECORD
    shutil.rmtree(folder, ignore_errors=True)
    data = record.data
    for number, prepared in enumerate(data.prepared):
        (folder / f"data-{number}").mkdir(parents=True)
        for file in prepared.folder.iterdir():
            with replacing(folder / f"data-{number}" / file.name) as copy:
                shutil.copyfile(file, copy)
    samples = zip(data.prepared, data.split.used, strict=True)
    content = {
        "beginning": asdict(record.beginning),
        "settings": record.settings,
        "choices": record.choices,
        "frequent_tokens": record.frequent_tokens,
        "sources": data.sources,
        "unanswered": data.unanswered,
        "by_reply": data.by_reply,
        "held_out_samples": [np.setdiff1d(np.arange(len(own)), used).tolist() for own, used in samples],
        "held_out_prompts": data.split.prompts,
    }
    write_json(folder / FILE, {"format": FORMAT_VERSION, "checksum": digest(content), "content": content})


def read_record(run: Path, run_id: str) -> RunRecord | None:
    """Return the record of the run with this id, unless it is absent or damaged."""
    folder = run / RECORD
    try:
        stored = json.loads((folder / FILE).read_bytes())
        require(stored["format"] <= FORMAT_VERSION, f"{run} was written by a newer blockdraft. Upgrade to go on.")
        content = stored["content"]
        if digest(content) != stored["checksum"] or content["beginning"]["run_id"] != run_id:
            return None
        held_out = content["held_out_samples"]
        prepared = [open_prepared(folder / f"data-{number}") for number in range(len(held_out))]
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return None
    used = [np.setdiff1d(np.arange(len(own)), held) for own, held in zip(prepared, held_out, strict=True)]
    split = Split(used, content["held_out_prompts"])
    data = TrainingData(
        prepared, split, content["sources"], content.get("unanswered", {}), content.get("by_reply", False)
    )
    beginning = RunState(**content["beginning"])
    return RunRecord(beginning, content["settings"], content["choices"], content["frequent_tokens"], data)
