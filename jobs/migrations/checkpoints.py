"""Checkpoints of formats 1 and 2. They are read as they lie, since `export` may not write beside them."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from pipeline.data.sampling.split import SPLIT_RULES
from pipeline.files import digest
from pipeline.target.fingerprint import digests_of
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import FORMAT_VERSION, Checkpoints, RunState

NOT_YET_STORED = {
    **{"target_architecture": None, "tensor_parallel": 1, "trust_remote_code": False},  # until format 2
    **{"date": None, "data_rules": 1, "mask_rules": 1},
    **{"target_commit": None, "commits": None},  # until format 3
}


def checkpoints_in(root: Path) -> Checkpoints:
    return Checkpoints(root, upgrade_checkpoint)


def reads_prompts_as_today(run: Path) -> bool:
    """Tell whether the run's prompts were read and joined by today's rules, and not an earlier release's."""
    checkpoint = checkpoints_in(run / "checkpoints").latest(lambda warning: None)
    return checkpoint is not None and checkpoint.state.data_rules == SPLIT_RULES


def upgrade_checkpoint(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the stored state in today's format. One that was edited gets no digest, and so counts as damaged."""
    if stored["format"] == FORMAT_VERSION:
        return stored
    values = {**NOT_YET_STORED, **stored["state"]}
    state = {field.name: values[field.name] for field in fields(RunState) if field.name in values}
    if stored["format"] == 1:
        is_whole = _agrees_with_itself(RunState(**state), folder)
    else:
        is_whole = digest(stored["state"]) == stored["sha256"]["state"]
    return {"sha256": {**stored["sha256"], "state": digest(state) if is_whole else None}, "state": state}


def has_fingerprint(target: TargetSpec, stored: str) -> bool:
    """Tell whether a stored fingerprint, whole or its first 16 digits, is this target's.

    Before format 3, it covered all safetensors files and no code.
    """
    if stored in (target.fingerprint, target.fingerprint[:16]):
        return True
    earlier = digest(list(digests_of(target.files, ["config.json", *target.files.matching("*.safetensors")]).values()))
    return stored in (earlier, earlier[:16])


def _agrees_with_itself(state: RunState, folder: Path) -> bool:
    """Check a state of format 1, which has no digest, against what it repeats."""
    named = re.fullmatch(r"step-(\d+)", folder.name)
    counts = (state.skipped_in_a_row, state.skipped_steps, state.step, state.identity["train.steps"])
    plain_values = {name: value for name, value in state.drafter.items() if not isinstance(value, dict)}
    return (
        all(type(count) is int and count >= 0 for count in counts)
        and list(counts) == sorted(counts)
        and (named is None or int(named[1]) == state.step)
        and state.dtype in ("float32", "bfloat16")
        and all(isinstance(text, str) for text in (state.run_id, state.target_path, state.target_type))
        and state.drafter_kind == state.identity["drafter"]
        and all(state.identity[f"drafter.{name}"] == value for name, value in plain_values.items())
    )
