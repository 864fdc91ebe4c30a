"""`blockdraft eval`: measure a drafter by real speculative decoding."""

import json
from dataclasses import asdict, replace
from typing import Any

from actors.engines.protocol import Draft
from actors.engines.registry import ENGINES
from jobs.cluster.places import check_split, gpus_at_hand, reserve_places
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DrafterSettings, Settings
from jobs.evaluation.measure import MeasurementSetup, check_decode_settings, evaluate, longest_request
from jobs.folders.paths import existing_path
from jobs.inputs.origin import origin_of, trained_options
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import as_served, target_of_drafter
from jobs.launch.cli import main
from jobs.reporting.closing import show_measurement
from jobs.reporting.console import say
from jobs.resolving.layout import resolve_layout
from jobs.training.record import read_record
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, require
from pipeline.hub import ModelFiles
from pipeline.serving.folder import find_drafter, read_drafter
from pipeline.serving.origin import Origin
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    if settings.draft is None:
        raise UserError("eval needs a drafter. Set draft to its folder, such as outputs/train/draft, or its Hub id.")
    files = find_drafter(existing_path(settings.draft), "draft")
    origin = origin_of(files)
    options = trained_options(origin, settings.data.template_options)
    settings = replace(settings, data=replace(settings.data, template_options=options))
    with gpus_at_hand(settings) as gpus:
        layout = resolve_layout(settings, gpus)
        target, reader, setup = _prepared(settings, files, origin)
        save_config(settings, folder, "eval")
        decode = settings.decode
        longest = longest_request(setup.sets, decode)
        with (
            reserve_places(layout, settings, folder) as places,
            places.target_pool(
                target, decode.most_requests, longest=longest, measures=True, template_options=options
            ) as pool,
        ):
            measured = evaluate(setup, pool, reader, folder)
    show_measurement(measured)
    say(f"The figures and the generations are in {folder}")
    return asdict(measured)


def _prepared(
    settings: Settings, files: ModelFiles, origin: Origin
) -> tuple[TargetSpec, PromptReader, MeasurementSetup]:
    sources = data_sources(settings.data, "held-out.jsonl", outputs_but_answers())
    draft = Draft(files.name, settings.drafter.proposals, files.commit)
    target = as_served(target_of_drafter(settings.target, origin, files.fetch([])), settings)
    drafter = read_drafter(draft.path, target, proposals=draft.proposals)
    config = drafter.config
    pair = Pair.of_target(config, target, drafter.draft_vocabulary)
    del drafter
    _check_unchanged(settings.drafter, config)
    ENGINES[settings.target.engine].check_target(target, config)
    check_split(settings.target, target, config)
    check_decode_settings(settings.decode, settings.target.engine, pair)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, config.proposals)
    sets = reader.prompt_sets(sources)
    record = read_record(files.fetch([]).parent, str(origin.run))
    setup = MeasurementSetup(
        target_path=target.source.name,
        draft=draft,
        sets=reader.request_sets(sets),
        engine=settings.target.engine,
        decode=settings.decode,
        drafter_share=len(config.layer_types) / target.depth,
        prompts_trained_on=record.data.count_trained_on(reader.as_measured(sets)) if record else None,
    )
    return target, reader, setup


def _check_unchanged(chosen: DrafterSettings, config: DrafterConfig) -> None:
    stored = json.loads(json.dumps({**asdict(config), "kind": config.kind, "layers": len(config.layer_types)}))
    for name, value in chosen.given().items():
        require(
            value == stored.get(name),
            f"drafter.{name} is {value}, but eval takes draft as it is, with {stored.get(name)}. Leave it unset.",
        )


if __name__ == "__main__":
    main("eval")
