"""What each command writes."""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from actors.trainer_group import MARKER, RENDEZVOUS
from pipeline.data.journal import header_of
from pipeline.serving.gguf import DRAFT_FILE, TARGET_FILE
from pipeline.serving.origin import MERGED_TARGET, PRIVATE_OPTIONS

RUN_ID = ".run-id"
WANDB_RUN = ".wandb-run.json"
CLOCK = ".clock.json"
RECORD = ".record"
HELD_OUT_ANSWERS = ".held-out-answers.json"
JOURNAL = ".journal.jsonl"
ANSWERS = "data.jsonl"
PLAN = "plan.json"
RECIPE = "recipe.yaml"
SERVED_COPIES = "drafters"  # of other trainers or from the Hub, in the form in which they were timed
UPLOADS = ".uploads"  # copies of the inputs that came with `ray job submit`


@dataclass(frozen=True)
class Outputs:
    replaced: tuple[str, ...] = ()  # files that are written whole, so that a later change to one is the user's
    growing: tuple[str, ...] = ()  # patterns of what the command adds to, or guards by itself
    shared: tuple[str, ...] = ()  # folders in which it only ever makes new files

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


def has_begun(folder: Path) -> bool:
    """Tell whether the folder's journal has an answer, which follows its first line."""
    if "format" not in header_of(folder / JOURNAL):
        return False
    with (folder / JOURNAL).open("rb") as journal:
        return bool(journal.readline() and journal.read(1))


OUTPUTS = {
    "build": Outputs(),  # each phase owns what it writes
    "plan": Outputs((PLAN, RECIPE)),
    "train": Outputs(
        replaced=(
            *("draft/config.json", "draft/model.safetensors", f"draft/{DRAFT_FILE}", f"draft/{TARGET_FILE}"),
            *("summary.json", "report.html", "eval/summary.json", "eval/generations.jsonl"),
        ),
        growing=(
            *("draft/*", "metrics.jsonl", "eval/history.jsonl", f"eval/{SERVED_COPIES}"),
            *(HELD_OUT_ANSWERS, RECORD, WANDB_RUN, CLOCK),
            *("checkpoints/step-*", "checkpoints/best", "checkpoints/.writing", RUN_ID, MARKER, RENDEZVOUS),
        ),
        shared=("draft", "eval", "checkpoints", "logs", "wandb"),
    ),
    "eval": Outputs(("summary.json", "generations.jsonl", "report.html"), growing=(SERVED_COPIES,), shared=("logs",)),
    "prepare": Outputs(("summary.json", "skipped.jsonl", "preview.jsonl")),
    "regenerate": Outputs((ANSWERS,), growing=(JOURNAL,), shared=("logs",)),
    "export": Outputs(
        ("config.json", "model.safetensors", DRAFT_FILE, TARGET_FILE),
        growing=("README.md", PRIVATE_OPTIONS, MERGED_TARGET),
    ),
    "bench": Outputs(("bench.json",)),
}
