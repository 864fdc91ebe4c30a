"""`blockdraft export`: turn a checkpoint or a drafter into a folder that engines serve, and upload it if asked."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from actors.engines.registry import serve_commands
from jobs.config.loading import Invocation
from jobs.config.saving import read_saved, save_config, saved_file
from jobs.config.schema import DataSettings, Settings
from jobs.config.validation import validate
from jobs.config.values import values_of
from jobs.exporting.hub import check_push, push
from jobs.exporting.sources import Original, open_original
from jobs.exporting.vocabulary import check_draft_vocabulary, keep_frequent_tokens
from jobs.inputs.sources import data_sources, outputs_but_answers, prepare_sources
from jobs.launch.cli import main
from jobs.reporting.card import write_model_card
from jobs.reporting.closing import show_serving
from pipeline.data.chat.template import today
from pipeline.data.prepared import supervised_counts
from pipeline.data.sampling.split import hold_out_conversations
from pipeline.errors import UserError, require
from pipeline.serving.figures import Measurement
from pipeline.serving.folder import weights_digest, write_drafter
from pipeline.target.spec import read_target


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    original = open_original(settings, folder)
    check_push(settings.export)
    drafter = original.drafter
    if settings.export.draft_vocabulary is not None:
        _shrink(original, settings.export.draft_vocabulary, settings)
    pair = replace(original.pair, draft_vocabulary=drafter.draft_vocabulary)

    save_config(settings, folder, "export")
    write_drafter(folder, drafter, getattr(torch, original.dtype), pair)
    measured = _measurement_of(folder, original.run, pair.config.proposals)
    show_serving(pair, write_model_card(pair, folder, measured))
    return {
        "step": pair.step,
        "drafter": pair.config.kind,
        "target": pair.target_path,
        "commands": serve_commands(pair, folder),
        "url": push(settings.export, pair, folder, measured),
    }


def _shrink(original: Original, size: int, settings: Settings) -> None:
    require(
        original.drafter.draft_vocabulary is None,
        "draft has a smaller vocabulary already. Export from its checkpoint, or leave export.draft_vocabulary unset.",
    )
    target = read_target(original.pair.target_path, settings.target.trust_remote_code, original.pair.target_commit)
    check_draft_vocabulary(size, original.pair.config, target)
    data, held_out = (settings.data, 0) if settings.data.path else _data_of(original.run, settings)
    prepared = prepare_sources(data, target, data_sources(data, "answers.jsonl", outputs_but_answers()), today())
    counts = supervised_counts(prepared, target.vocab_size, hold_out_conversations(prepared, held_out).used)
    keep_frequent_tokens(original.drafter, size, target, counts)


def _data_of(run: Path, settings: Settings) -> tuple[DataSettings, int]:
    """Return the run's data, and how many prompts it held out of that. Counting their answers would flatter a score."""
    file = saved_file(run, "train")
    if file is None:
        raise UserError("export.draft_vocabulary counts the tokens of the target's answers. Set data.path to those.")
    saved = read_saved(file)
    own = validate({**values_of(settings), "data": saved.get("data", {}), "eval": saved.get("eval", {})})
    return own.data, own.eval.prompts if own.data.path and own.eval.path is None else 0


def _measurement_of(exported: Path, run: Path, proposals: int) -> Measurement | None:
    """Return what the run measured, if that was these very weights."""
    try:
        measured = TypeAdapter(Measurement).validate_json((run / "eval" / "summary.json").read_bytes())
    except (OSError, ValidationError):
        return None
    is_same = measured.weights_sha256 == weights_digest(exported)
    return measured if is_same and len(measured.acceptance_by_position) == proposals else None


if __name__ == "__main__":
    main("export")
