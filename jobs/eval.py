"""`blockdraft eval`: measure a drafter by real speculative decoding."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.engines.protocol import Draft
from jobs.cluster.layout import check_layout, check_target, open_layout
from jobs.config.saving import save_config
from jobs.config.schema import DrafterSettings, Settings
from jobs.evaluation.measure import MeasurementSetup, check_decode_settings, evaluate
from jobs.folders.paths import existing_path
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import target_of_drafter
from jobs.launch.cli import main
from jobs.reporting.closing import show_measurement
from jobs.reporting.console import say
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, require
from pipeline.serving.folder import drafter_folder, find_drafter, read_drafter
from pipeline.serving.pair import Pair


def run(settings: Settings, folder: Path) -> dict[str, Any]:
    if settings.draft is None:
        raise UserError("eval needs a drafter. Set draft to its folder, such as outputs/train/draft, or its Hub id.")
    check_layout(settings.cluster, settings.target)
    sources = data_sources(settings.data, "held-out.jsonl", outputs_but_answers())
    name = existing_path(settings.draft)
    stored = drafter_folder(name, "draft")
    files = find_drafter(name, "draft")
    draft = Draft(files.name, settings.drafter.proposals, files.commit)
    target = target_of_drafter(settings.target, stored)
    drafter = read_drafter(draft.path, target, proposals=draft.proposals)
    config = drafter.config
    pair = Pair.of_target(config, target, drafter.draft_vocabulary)
    del drafter
    _check_unchanged(settings.drafter, config)
    check_target(settings.target, target, config)
    check_decode_settings(settings.decode, settings.target.engine, pair)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, config.proposals)
    setup = MeasurementSetup(
        target_path=target.path,
        draft=draft,
        sets=reader.request_sets(sources),
        engine=settings.target.engine,
        decode=settings.decode,
        drafter_share=len(config.layer_types) / target.depth,
    )

    save_config(settings, folder, "eval")
    with (
        open_layout(settings.cluster, settings.target, folder) as layout,
        layout.target_pool(target, settings.decode.most_requests) as pool,
    ):
        measured = evaluate(setup, pool, reader, folder)
    show_measurement(measured)
    say(f"The figures and the generations are in {folder}")
    return asdict(measured)


def _check_unchanged(chosen: DrafterSettings, config: DrafterConfig) -> None:
    stored = json.loads(json.dumps({**asdict(config), "kind": config.kind, "layers": len(config.layer_types)}))
    for name, value in chosen.given().items():
        require(
            value == stored.get(name),
            f"drafter.{name} is {value}, but eval takes draft as it is, with {stored.get(name)}. Leave it unset.",
        )


if __name__ == "__main__":
    main("eval")
