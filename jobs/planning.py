"""Everything about a training run that is settled, and checked, before Ray starts."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from jobs.console import say, warn
from jobs.evaluation import check_decode_settings
from jobs.inputs import CORPUS, PromptReader, open_sources, open_target, prepare_sources
from jobs.outputs import existing_path
from jobs.overrides import explain, flatten, suggestion
from jobs.settings import Settings
from pipeline.checkpoint import RunState
from pipeline.data.chat import ChatFormat
from pipeline.data.plan import Part, Plan, PlanOptions, shuffled
from pipeline.data.prepared import Prepared
from pipeline.decoding.requests import Request
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.derive import choose_mask_token, derive_config, option_names
from pipeline.drafters.folder import drafter_folder, read_drafter
from pipeline.drafters.registry import config_type, drafter_types
from pipeline.drafters.start import Start, warm_config
from pipeline.errors import UserError, require
from pipeline.files import digest, file_digest
from pipeline.hub import portable_name
from pipeline.target.fingerprint import target_fingerprint
from pipeline.target.spec import TargetSpec

DEFAULT_KIND, DEFAULT_SHAPE = "dfly", {"layers": 2, "proposals": 6}
HELD_OUT_SHARE = 0.05  # at most, when evaluation prompts come out of the training data
DECIDING = ("batch_size", "anchors", "learning_rate", "warmup", "betas", "weight_decay", "clip", "copy_target_layers")


@dataclass(frozen=True)
class Run:
    settings: Settings
    folder: Path
    start: Start
    plan: Plan
    steps: int
    longest_sample: int
    chat: ChatFormat
    held_out: dict[str, list[Request]]
    identity: dict[str, Any]

    def check_continues(self, state: RunState, dtype: str | None = None) -> None:
        """Refuse a checkpoint that this run would not have produced."""
        before, now = (
            {**state.identity, "cluster.dtype": state.dtype},
            {**self.identity, "cluster.dtype": dtype or state.dtype},
        )
        changed = [
            f"{name} ({before.get(name)} then, {now.get(name)} now)"
            for name in {**before, **now}
            if before.get(name) != now.get(name)
        ]
        require(
            not changed,
            f"{self.folder} holds a run with other settings: {'; '.join(changed[:4])}. Change them back to resume. To "
            "start afresh, choose another output_dir; to start warm, also set train.init_from to this run's export.",
        )


def _drafter_options(settings: Settings, kind: str) -> dict[str, Any]:
    given = {name: value for name, value in settings.drafter.items() if value is not None and name != "kind"}
    known, types = option_names(kind), {"layers": int, **get_type_hints(config_type(kind))}
    for name, value in given.items():
        require(name in known, f"{kind} has no setting drafter.{name}. {suggestion(name, known)}")
        try:
            given[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise UserError(explain(error, f"drafter.{name} ")) from error
    return given


def _choose_start(settings: Settings, target: TargetSpec, chat: ChatFormat) -> Start:
    kind, name = settings.drafter["kind"], settings.train.init_from
    if name is not None:
        name = portable_name(existing_path(name), drafter_folder(existing_path(name), "train.init_from"))
        stored = read_drafter(name, target, "train.init_from", settings.drafter["proposals"]).config
        kind = kind or stored.kind
        config, why = warm_config(stored, kind, target, _drafter_options(settings, kind)), "as in train.init_from"
    else:
        options = _drafter_options(settings, kind or DEFAULT_KIND)
        mask, why = (
            (options["mask_token_id"], "as set")
            if "mask_token_id" in options
            else choose_mask_token(target, chat.tokenizer)
        )
        shape = {**DEFAULT_SHAPE, **({"layers": None} if "layer_types" in options else {})}
        config = derive_config(kind or DEFAULT_KIND, target, **{**shape, "mask_token_id": mask, **options})
    say(
        f"Drafter: {config.kind}, {len(config.layer_types)} layer(s), {config.proposals} proposals, "
        f"taps {list(config.taps)}, mask token {config.mask_token_id} ({why})."
    )
    _check_drafter(settings, config)
    return Start(config, target, settings.seed, name, settings.train.copy_target_layers)


def _check_drafter(settings: Settings, config: DrafterConfig) -> None:
    if config.sliding_window is not None and config.sliding_window < config.rows:
        warn(
            f"drafter.sliding_window={config.sliding_window} is shorter than a block of {config.rows} rows. Engines "
            "disagree on what such a layer sees to its right, so some will serve it differently from how it trains."
        )
    known = [term for model in drafter_types().values() for term in model.own_terms]
    for stage in settings.schedule.stages.values():
        for name in stage.own_terms:
            require(name in known, f"schedule: no drafter has the loss '{name}'. Choose from {', '.join(known)}.")
    check_decode_settings(settings, config)


def _hold_out(prepared: Prepared, count: int, reader: PromptReader) -> tuple[np.ndarray, list[Request]]:
    """The samples left for training, and prompts from the rows that are not."""
    rows, kept = prepared.index[:, 1], prepared.tally.kept
    held = shuffled(kept, 0)[: min(count, int(kept * HELD_OUT_SHARE))]
    if count and not len(held):
        warn("The data is too small to hold rows out, so the drafter is measured on prompts that it trains on.")
    requests = []
    for index, sample in enumerate(np.searchsorted(rows, held if len(held) else np.arange(min(count, kept)))):
        ids, supervised = prepared[sample]
        length = min(int(supervised.argmax()) or len(ids) // 2, reader.max_prompt)
        requests.append(reader.request(ids[:length].tolist(), index))
    return np.flatnonzero(~np.isin(rows, held)), requests


def plan_run(settings: Settings, folder: Path) -> Run:
    data, train, evaluation = settings.data, settings.train, settings.eval
    sources = open_sources(settings, data.path, "answers.jsonl")
    require(
        data.weights is None or len(data.weights) == len(sources),
        f"data.weights has {len(data.weights or ())} entries and data.path has {len(sources)}. Give one weight each.",
    )
    eval_path = evaluation.path or (str(CORPUS / "held-out.jsonl") if data.path is None else None)
    eval_sources = open_sources(settings, eval_path, "", "eval.path") if eval_path else []
    target = open_target(settings)
    chat = ChatFormat(target, data.template_options)
    start = _choose_start(settings, target, chat)
    reader = PromptReader(settings, target, start.config.proposals)
    held_out, prepared = (
        reader.request_sets(eval_sources if evaluation.prompts else [], evaluation.prompts),
        prepare_sources(settings, target, sources),
    )

    parts = []
    for index, samples in enumerate(prepared):
        used, requests = _hold_out(samples, 0 if eval_sources else -(-evaluation.prompts // len(sources)), reader)
        parts.append(Part(samples, used, data.weights[index] if data.weights else len(used)))
        if requests:
            held_out.setdefault("held_out", []).extend(requests)
    options = PlanOptions(
        settings.seed, train.batch_size, train.anchors, start.config.proposals, train.row_tokens, train.row_blocks
    )
    plan = Plan(parts, options)
    steps = train.steps or math.ceil(train.epochs * plan.epoch_samples / train.batch_size)
    say(f"Plan: {steps:,} steps of {train.batch_size} samples, out of {plan.epoch_samples:,} samples to train on.")

    identity = {
        "target.path": target_fingerprint(target)[:16],
        "data.path (its tokens and masks)": digest([samples.summary["fingerprint"] for samples in prepared])[:16],
        "data.weights": data.weights,
        "eval.prompts (rows held out)": sum(map(len, prepared)) - plan.epoch_samples,
        "seed": settings.seed,
        "train.steps": steps,
        "train.init_from": start.init_from and _weights_fingerprint(start.init_from),
        **{f"train.{name}": getattr(train, name) for name in DECIDING},
        "drafter": start.config.kind,
        **dict(flatten(asdict(start.config), "drafter.")),
        "schedule": list(settings.schedule.stages),
        **dict(flatten(asdict(settings.schedule), "schedule.")),
    }
    longest = max(int(samples.lengths().max()) for samples in prepared)
    return Run(settings, folder, start, plan, steps, longest, chat, held_out, json.loads(json.dumps(identity)))


def _weights_fingerprint(name: str) -> str:
    folder = drafter_folder(name, "train.init_from")
    return digest([file_digest(file) for file in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])])[:16]
