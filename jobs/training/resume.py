"""What makes a run the same run, and what a job takes over from the one before it."""

import json
import re
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.config.schema import Settings
from jobs.config.values import flatten
from jobs.folders.outputs import RUN_ID
from jobs.reporting.console import warn
from jobs.reporting.metrics import StepLog
from pipeline.data.prepared import MASK_RULES, Prepared
from pipeline.errors import require
from pipeline.files import digest, file_digest, replacing
from pipeline.hub import TEMPLATES
from pipeline.serving.folder import drafter_folder
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState
from pipeline.training.initialisation import Initialisation

DECIDING = (
    *("batch_size", "anchors", "learning_rate", "warmup", "rate_schedule", "head_coverage"),
    *("betas", "weight_decay", "clip", "copy_target_layers"),
)
STAGE_RATE = re.compile(r"schedule\.stages\.[^.]+\.(rate|cooldown)")
SHOWN_CHANGES = 4
TARGET = "target.path"
DATA = "data.path (its tokens and masks)"
HELD_OUT_SAMPLES = "eval.prompts (rows held out)"


def run_identity(
    settings: Settings, initialisation: Initialisation, prepared: list[Prepared], train_samples: int, steps: int
) -> dict[str, Any]:
    """Return every setting and fingerprint that decides the result. Checkpoints store these keys."""
    config = initialisation.config
    identity = {
        TARGET: initialisation.target.fingerprint[:16],
        DATA: _data_fingerprint(prepared),
        "data.weights": settings.data.weights,
        HELD_OUT_SAMPLES: sum(map(len, prepared)) - train_samples,
        "seed": settings.seed,
        "train.steps": steps,
        "train.init_from": initialisation.init_from and _weights_fingerprint(initialisation.init_from),
        **{f"train.{name}": getattr(settings.train, name) for name in DECIDING},
        "drafter": config.kind,
        **dict(flatten(asdict(config), "drafter.")),
        "schedule": list(settings.schedule.stages),
        **dict(flatten(asdict(settings.schedule), "schedule.")),
    }
    if settings.train.rate_schedule == "cosine":  # which the stages' own rates have no part in
        identity = {key: value for key, value in identity.items() if not STAGE_RATE.fullmatch(key)}
    return json.loads(json.dumps(identity))


def _data_fingerprint(prepared: list[Prepared]) -> str:
    return digest([samples.summary["fingerprint"] for samples in prepared])[:16]


def _has_corrected_data(state: RunState, fingerprint: str, target: TargetSpec) -> bool:
    lacked_templates = state.commits is None and bool(target.files.commit and target.files.matching(TEMPLATES))
    return (state.mask_rules < MASK_RULES or lacked_templates) and state.identity.get(DATA) != fingerprint


def steps_to_keep(state: RunState, prepared: list[Prepared], target: TargetSpec) -> int | None:
    """Corrected masks may change the number of samples. That must not change the length of a run under way."""
    if _has_corrected_data(state, _data_fingerprint(prepared), target):
        return state.identity.get("train.steps")
    return state.kept_steps


def check_continues(
    state: RunState, identity: dict[str, Any], target: TargetSpec, dtype: str | None, folder: Path
) -> None:
    """Refuse a checkpoint that this run would not have produced."""
    before = {"train.rate_schedule": "cosine", **state.identity, "cluster.dtype": state.dtype}
    now = {**identity, "cluster.dtype": dtype or state.dtype}
    if target.has_fingerprint(before[TARGET]):
        before[TARGET] = now[TARGET]
    is_corrected = _has_corrected_data(state, identity[DATA], target)
    if is_corrected:
        before |= {name: now[name] for name in (DATA, HELD_OUT_SAMPLES)}
    changed = [
        f"{name} ({before.get(name)} then, {now.get(name)} now)"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]
    require(
        not changed,
        f"{folder} holds a run with other settings: {'; '.join(changed[:SHOWN_CHANGES])}. "
        "Give the settings that it began with to resume. To start afresh, choose another output_dir; "
        "to start warm, also set train.init_from to this run's export.",
    )
    if is_corrected:
        warn(
            "This run began with an earlier blockdraft, and its data now gives other tokens or masks, as it does "
            "where this version corrects them. The run goes on with the corrected ones and keeps its length. "
            "If you changed data.path or its files, stop now and change them back."
        )


def lasting_run_id(folder: Path, state: RunState | None) -> str:
    """Return W&B's id for the run. It is noted at once, for a job that is killed before its first checkpoint."""
    note = folder / RUN_ID
    noted = note.read_text(errors="replace") if note.exists() else ""
    if state is not None:
        run_id = state.run_id
    elif re.fullmatch("[0-9a-f]{12}", noted):
        run_id = noted
    else:
        run_id = secrets.token_hex(6)
    with replacing(note) as file:
        file.write_text(run_id)
    return run_id


def rewind_logs(metrics: StepLog, scores: StepLog, step: int) -> None:
    """Drop what came after the checkpoint, and say what is missing before it."""
    logged = {entry["step"] for entry in metrics.read()}
    missing = [number for number in range(1, step + 1) if number not in logged]
    if missing:
        warn(
            f"{metrics.path} is cut short or damaged: it lacks {len(missing)} of the first {step} steps, from step "
            f"{missing[0]} on. The weights are whole, but the report's curves and times leave those steps out."
        )
    if scores.damaged_lines():
        warn(f"{scores.path} has {scores.damaged_lines()} damaged line(s). Their scores are dropped.")
    metrics.rewind(step)
    scores.rewind(step)


def _weights_fingerprint(name: str) -> str:
    folder = drafter_folder(name, "train.init_from")
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
    return digest([file_digest(file) for file in files])[:16]
