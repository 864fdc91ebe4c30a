"""`blockdraft eval`: measure a drafter by real speculative decoding."""

import json
from dataclasses import asdict

from actors.engine import Draft
from jobs.cli import main
from jobs.console import say
from jobs.evaluation import check_decode_settings, evaluate, show_summary
from jobs.inputs import PromptReader, open_sources, open_target
from jobs.layout import open_layout
from jobs.outputs import existing_path, output_dir, owned
from jobs.settings import Settings
from pipeline.drafters.folder import drafter_folder, read_drafter
from pipeline.errors import UserError, require
from pipeline.hub import portable_name


def run(settings: Settings) -> None:
    if settings.draft is None:
        raise UserError("eval needs a drafter. Set draft to its folder, such as outputs/train/draft, or its Hub id.")
    sources = open_sources(settings, settings.data.path, "held-out.jsonl")
    name = existing_path(settings.draft)
    draft = Draft(portable_name(name, drafter_folder(name, "draft")), settings.drafter["proposals"])
    target = open_target(settings)
    config = read_drafter(draft.path, target, proposals=draft.proposals).config
    stored = json.loads(json.dumps({**asdict(config), "kind": config.kind, "layers": len(config.layer_types)}))
    for option, value in settings.drafter.items():
        require(
            value in (None, stored.get(option)),
            f"drafter.{option} is {value}, but eval takes draft as it is, with {stored.get(option)}. Leave it unset.",
        )
    check_decode_settings(settings, config)
    reader = PromptReader(settings, target, config.proposals)
    sets = reader.request_sets(sources)
    folder = output_dir(settings.output_dir, "eval")
    with owned(folder), open_layout(settings, folder) as layout, layout.target_pool(target) as pool:
        summary = evaluate(settings, pool, reader.chat, draft, sets, folder)
    show_summary(summary)
    say(f"The figures and the generations are in {folder}")


if __name__ == "__main__":
    main("eval")
