"""`blockdraft eval`: measure a drafter by real speculative decoding."""

import json
from dataclasses import asdict, replace
from typing import Any

from actors.engines.registry import ENGINES
from actors.target_worker import TargetWorker
from jobs.cluster.places import check_split, gpus_at_hand, reserve_places
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DrafterSettings, Settings
from jobs.evaluation.gguf_arms import check_gguf_context, check_gguf_server, with_gguf_flags
from jobs.evaluation.measure import evaluate
from jobs.evaluation.setup import (
    MeasurementSetup,
    check_decode_settings,
    longest_request,
    most_proposals,
    open_candidate,
    open_others,
)
from jobs.exporting.writing import served_with
from jobs.inputs.gguf import check_gguf_is_used, gguf_server, gguf_target
from jobs.inputs.origin import origin_of, trained_options
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import as_served, is_retargeted, target_of_drafter
from jobs.launch.cli import main
from jobs.reporting.closing import show_measurement, show_verdict
from jobs.reporting.console import say
from jobs.reporting.report import write_eval_report
from jobs.reporting.serving import LoggedRequests
from jobs.resolving.layout import resolve_layout
from jobs.training.record import read_record
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, require
from pipeline.hub import ModelFiles
from pipeline.serving.folder import find_drafter
from pipeline.serving.origin import MERGED_TARGET, Origin


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    if settings.draft is None:
        raise UserError("eval needs a drafter. Set draft to its folder, such as outputs/train/draft, or its Hub id.")
    files = find_drafter(settings.draft, "draft")
    origin = origin_of(files)
    options = trained_options(origin, settings.data.template_options)
    settings = replace(settings, data=replace(settings.data, template_options=options))
    with gpus_at_hand(settings) as gpus:
        layout = resolve_layout(settings, gpus)
        reader, setup = _prepared(settings, files, origin)
        check_gguf_is_used(settings, gguf_server(settings) is not None)
        if gguf_server(settings):
            check_gguf_server(settings, layout)
            check_gguf_context(settings, setup.sets)
            gguf_target(settings, setup.target, *(one.pair for one in (setup.ours, *setup.others.values())))
        save_config(settings, folder, "eval")
        decode = settings.decode
        longest = longest_request(setup.sets, decode)
        with (
            reserve_places(layout, settings, folder) as places,
            places.target_pool(
                setup.target, decode.most_requests, longest=longest, measures=True, template_options=options
            ) as pool,
        ):
            budget = pool.result(pool.submit(TargetWorker.serving_budget, setup.ours.pair.config))
            if gguf_server(settings):
                budget = with_gguf_flags(budget, settings, places.capturers[0].hardware.threads)
            measured = evaluate(setup, budget, places, pool, reader, folder)
    pair = replace(setup.ours.pair, budget=budget)
    report = write_eval_report(folder, measured, pair, reader.chat.tokenizer, settings)
    say(f"The report is {report}, with the figures and the generations beside it.")
    show_measurement(measured)
    show_verdict(measured, pair, LoggedRequests())
    return asdict(measured)


def _prepared(settings: Settings, files: ModelFiles, origin: Origin) -> tuple[PromptReader, MeasurementSetup]:
    sources = data_sources(settings.data, "held-out.jsonl", outputs_but_answers())
    stored = files.fetch([])
    target = as_served(target_of_drafter(settings.target, origin, stored), settings)
    ours = open_candidate(files, "draft", settings, target, settings.drafter.proposals)
    if target.adapter and (stored / MERGED_TARGET).is_dir() and not is_retargeted(origin, target):
        ours = replace(ours, pair=served_with(ours.pair, target, stored.absolute()))
    ours = replace(ours, pair=replace(ours.pair, origin=ours.pair.origin.with_lengths_of(origin)))
    config = ours.pair.config
    _check_unchanged(settings.drafter, config)
    ENGINES[settings.target.engine].check_target(target, config)
    check_split(settings.target, target, config)
    check_decode_settings(settings.decode, settings.target.engine, ours.pair)
    others = open_others(settings, target)
    proposals = most_proposals(config.proposals, others)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, proposals)
    sets = reader.prompt_sets(sources)
    record = read_record(stored.parent, str(origin.run))
    is_trained_on = record.data.are_trained_on(reader.as_measured(sets)) if record else None
    return reader, MeasurementSetup(settings, target, ours, others, reader.request_sets(sets), is_trained_on)


def _check_unchanged(chosen: DrafterSettings, config: DrafterConfig) -> None:
    stored = json.loads(json.dumps({**asdict(config), "kind": config.kind, "layers": len(config.layer_types)}))
    for name, value in chosen.given().items():
        require(
            value == stored.get(name),
            f"drafter.{name} is {value}, but eval takes draft as it is, with {stored.get(name)}. Leave it unset.",
        )


if __name__ == "__main__":
    main("eval")
