"""What a new run derives from its settings, its target and its data, and puts on record."""

import json
import re
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.config.keeping import deciding_values
from jobs.config.schema import Settings
from jobs.config.values import flatten
from jobs.folders.outputs import RUN_ID
from jobs.inputs.origin import origin_of
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.resolving.job import Job
from jobs.training.record import RunRecord, TrainingData
from pipeline.data.prepared import MASK_RULES
from pipeline.data.reading.sources import Source
from pipeline.data.sampling.split import SPLIT_RULES
from pipeline.errors import require
from pipeline.files import digest, file_digest, replacing
from pipeline.hub import pinned_commits
from pipeline.serving.folder import drafter_folder, find_drafter
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState
from pipeline.training.frequent_head import frequent_tokens

# The names under which checkpoints and model cards hold what is not a setting's value.
TARGET = "target.path"
DATA = "data.path (its tokens and masks)"
HELD_OUT_SAMPLES = "eval.prompts (rows held out)"
INIT_FROM = "train.init_from"


def require_inputs(settings: Settings, command: str) -> None:
    """Refuse to begin a new run without a target and data."""
    require(
        settings.target.path and settings.data.path,
        f"{command} needs your model and your data, as target.path=MODEL data.path=DATA. "
        f"For the demo, run: blockdraft {command} experiment=demo",
    )


def training_sources(settings: Settings) -> list[Source]:
    data = settings.data
    sources = data_sources(data, "answers.jsonl", outputs_but_answers())
    require(
        data.weights is None or len(data.weights) == len(sources),
        f"data.weights has {len(data.weights or ())} entries and data.path has {len(sources)}. Give one weight each.",
    )
    return sources


def files_digest(sources: list[Source]) -> str:
    return digest([source.fingerprint() for source in sources])


def new_record(job: Job, data: TrainingData, date: str, folder: Path, choices: dict[str, str]) -> RunRecord:
    target = job.target
    drafter = job.identity.drafter
    beginning = RunState(
        step=0,
        skipped_steps=0,
        skipped_in_a_row=0,
        run_id=run_id_in(folder),
        identity=_identity_by_key(job, data),
        drafter_kind=drafter.kind,
        drafter=json.loads(json.dumps(asdict(drafter))),
        date=date,
        data_rules=SPLIT_RULES,
        mask_rules=MASK_RULES,
        **present_state(job),
        **_lengths_trained(job.settings.train.init_from, data),
    )
    return RunRecord(beginning, deciding_values(job.settings), choices, head_tokens(job.settings, target, data), data)


def _lengths_trained(init_from: str | None, data: TrainingData) -> dict[str, Any]:
    """Return the longest sample that the drafter has seen. That includes train.init_from's, which may be unknown."""
    own = max(int(replies.stops.max(initial=0)) for replies in data.replies)
    earlier = origin_of(find_drafter(init_from, INIT_FROM)).longest_trained if init_from else 0
    if earlier is None or earlier > own:
        return {"longest_trained": earlier}
    return {"longest_trained": own, "too_long_records": data.use.too_long}


def present_state(job: Job) -> dict[str, Any]:
    """Return what a checkpoint says of where and how the target ran, which may differ from one start to the next."""
    target = job.target
    return {
        "dtype": job.layout.dtype,
        "target_path": target.source.name,
        "target_type": target.model_type,
        "target_architecture": target.architecture,
        "target_commit": target.source.commit,
        "tensor_parallel": job.settings.target.tensor_parallel,
        "trust_remote_code": target.trust_remote_code,
        "commits": pinned_commits(),
    }


def head_tokens(settings: Settings, target: TargetSpec, data: TrainingData) -> list[int] | None:
    coverage = settings.train.head_coverage
    tokens = frequent_tokens(data.token_counts(target), coverage, target) if coverage else None
    return None if tokens is None else tokens.tolist()


def weights_fingerprint(init_from: str | None) -> str | None:
    if init_from is None:
        return None
    folder = drafter_folder(init_from, INIT_FROM)
    return digest([file_digest(file) for file in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])])[:16]


def _identity_by_key(job: Job, data: TrainingData) -> dict[str, Any]:
    """Return the identity as checkpoints hold it and the model card shows it, with fingerprints for the inputs."""
    settings = job.settings
    deciding = deciding_values(settings)
    values = {
        TARGET: job.target.fingerprint[:16],
        DATA: data.fingerprint,
        "data.weights": settings.data.weights,
        HELD_OUT_SAMPLES: data.held_out_samples,
        "seed": settings.seed,
        **{key: value for key, value in deciding.items() if key.startswith("train.") and key != "train.epochs"},
        "train.steps": job.identity.steps,
        INIT_FROM: weights_fingerprint(settings.train.init_from),
        "drafter": job.identity.drafter.kind,
        **dict(flatten(asdict(job.identity.drafter), "drafter.")),
        "schedule": list(settings.schedule.stages),
        **dict(flatten(deciding["schedule"], "schedule.")),
    }
    return json.loads(json.dumps(values))


def run_id_in(folder: Path) -> str:
    """Return the id of a run without a checkpoint. A build, or a job that was killed early, has left one."""
    note = folder / RUN_ID
    noted = note.read_text(errors="replace") if note.exists() else ""
    return noted if re.fullmatch("[0-9a-f]{12}", noted) else secrets.token_hex(6)


def leave_run_id(folder: Path, run_id: str) -> str:
    with replacing(folder / RUN_ID) as file:
        file.write_text(run_id)
    return run_id
