"""`blockdraft export`: turn a checkpoint or a drafter into a folder that engines serve, and upload it if asked."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.engines.registry import GGUF_SERVER
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DataSettings, Settings
from jobs.config.validation import validate
from jobs.config.values import values_of
from jobs.exporting.hub import check_push, push
from jobs.exporting.sources import Original, open_original
from jobs.exporting.vocabulary import check_draft_vocabulary, keep_frequent_tokens
from jobs.exporting.writing import check_replaceable, with_gguf_files, write_export
from jobs.inputs.gguf import check_gguf_is_used, exports_gguf, gguf_target
from jobs.inputs.origin import saved_values, trained_options, with_stored_options
from jobs.inputs.sources import data_sources, outputs_but_answers, prepare_sources
from jobs.launch.cli import main
from jobs.migrations.splits import hold_out_first_prompts
from jobs.reporting.card import read_findings, with_runs_budget
from jobs.reporting.closing import show_serving, show_verdict
from jobs.reporting.serving import drafter_offers, for_folder
from jobs.training.record import RunRecord, read_record
from pipeline.blocks import Ints
from pipeline.data.chat.template import today
from pipeline.data.prepared import supervised_counts
from pipeline.errors import UserError, require
from pipeline.serving.origin import Origin
from pipeline.target.spec import TargetSpec


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    original = open_original(settings, folder)
    origin = original.pair.origin
    check_replaceable(folder, origin, original.drafter)
    check_push(settings.export, origin, original.drafter)
    record = read_record(original.run, str(origin.run)) if original.run else None
    if settings.checkpoint is not None:
        saved = saved_values(original.run, "data", "template_options")
        origin = with_stored_options(origin, record.settings["data.template_options"] if record else saved)
    drafter = original.drafter
    check_gguf_is_used(settings, exports_gguf(settings))
    gguf = None
    if exports_gguf(settings) and original.target is not None:
        kept = settings.export.draft_vocabulary or drafter.draft_vocabulary
        gguf = gguf_target(settings, original.target, replace(original.pair, draft_vocabulary=kept))
    if settings.export.draft_vocabulary is not None:
        target = _target_to_shrink_for(original, settings.export.draft_vocabulary)
        counts = _token_counts(settings, target, origin, record, original.run)
        keep_frequent_tokens(drafter, settings.export.draft_vocabulary, target, counts)
    pair = replace(original.pair, draft_vocabulary=drafter.draft_vocabulary, origin=origin)
    pair = with_gguf_files(with_runs_budget(pair, original.run), settings, folder)
    pair = replace(pair, gguf_precision=gguf.precision if gguf else None)
    require(
        settings.target.llamacpp_options.items() <= pair.server_arguments(GGUF_SERVER.name).items(),
        "export gives llama.cpp the flags that the drafter's run had. Leave out target.llamacpp_options, and add "
        "yours to the command that it prints.",
    )

    save_config(settings, folder, "export")
    card = write_export(folder, drafter, original.dtype, pair, original.target, original.run, gguf)
    findings = read_findings(original.run, pair, folder)
    measured = for_folder(findings.measured, pair, str(folder)) if findings.measured else None
    show_serving(pair, card, measured)
    show_verdict(measured, pair, findings.logged_requests)
    return {
        "step": pair.origin.step,
        "drafter": pair.config.kind,
        "target": pair.target_path,
        "commands": {engine: offer.command for engine, offer in drafter_offers(measured, pair, str(folder)).items()},
        "url": push(settings.export, pair, folder, original.run, original.card),
    }


def _target_to_shrink_for(original: Original, size: int) -> TargetSpec:
    require(
        original.drafter.draft_vocabulary is None,
        "draft has a smaller vocabulary already. Export from its checkpoint, or leave export.draft_vocabulary unset.",
    )
    require(
        not original.pair.is_retargeted,
        "export.draft_vocabulary stores rows of the target's head, and the drafter was trained for another target. "
        "Give that one as target.path, or leave export.draft_vocabulary unset.",
    )
    target = original.target
    assert target is not None
    check_draft_vocabulary(size, original.pair.config, target)
    return target


def _token_counts(
    settings: Settings, target: TargetSpec, origin: Origin, record: RunRecord | None, run: Path | None
) -> Ints:
    """Count in `data.path`, or else in what the run trained on. Its held-out answers would flatter a score."""
    if settings.data.path:
        options = trained_options(origin, settings.data.template_options)
        data, held_out = replace(settings.data, template_options=options), 0
    elif record is not None:
        return record.data.token_counts(target)
    else:
        data, held_out = _saved_data(run, settings)
    sources = data_sources(data, "answers.jsonl", outputs_but_answers())
    prepared = prepare_sources(data, target, sources, today(), joined=not held_out)
    return supervised_counts(prepared, target.vocab_size, hold_out_first_prompts(prepared, held_out).used)


def _saved_data(run: Path | None, settings: Settings) -> tuple[DataSettings, int]:
    """Return the data of an earlier release's run, which has no record, and how many prompts it held out of that."""
    saved = saved_values(run)
    if run is None or not saved:
        raise UserError("export.draft_vocabulary counts the tokens of the target's answers. Set data.path to those.")
    own = validate({**values_of(settings), "data": saved.get("data", {}), "eval": saved.get("eval", {})})
    data = own.data
    if isinstance(data.path, str) and Path(data.path).is_relative_to(then := saved.get("output_dir") or run):
        data = replace(data, path=str(run / Path(data.path).relative_to(then)))  # it moves with the run
    return data, own.eval.prompts if data.path and own.eval.path is None else 0


if __name__ == "__main__":
    main("export")
