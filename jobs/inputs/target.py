"""From settings to the target."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import is_offline_mode

from actors.engines.registry import ENGINES
from jobs.config.schema import DEMO_TARGET, TargetSettings
from jobs.migrations.cards import target_on_card
from jobs.reporting.console import say, warn
from pipeline.errors import require
from pipeline.hub import looks_like_hub_id
from pipeline.serving.folder import trained_at, trained_for
from pipeline.target.adapter import is_adapter
from pipeline.target.spec import TargetSpec, find_target, read_target
from pipeline.target.vocabulary import locate_vocabulary

SPARE_POSITIONS = 8  # SGLang keeps this many between the longest sequence and the target's limit


def open_target(chosen: TargetSettings, with_weights: bool = True) -> TargetSpec:
    servers = " or ".join(name for name, engine in ENGINES.items() if engine.is_server)
    require(
        ENGINES[chosen.engine].is_server or (chosen.tensor_parallel == 1 and not chosen.options),
        "target.tensor_parallel and target.options are for a serving engine. "
        f"Set target.engine={servers}, or leave them out.",
    )
    path = chosen.path or DEMO_TARGET
    files = find_target(path, chosen.revision)
    if files.commit:
        say(f"{path} is at commit {files.commit}.")
    if files.hub_error and not is_offline_mode():
        warn(f"The Hub could not be asked about {path} ({files.hub_error}), so only its cached files are used.")
    target = read_target(path, chosen.trust_remote_code, chosen.revision, with_weights)
    if with_weights:
        if is_adapter(files):
            say(f"The adapter is merged into its base model in {target.path}. That is the model to serve.")
        locate_vocabulary(target)
    return target


def is_gone(target_path: str) -> bool:
    return not looks_like_hub_id(target_path) and not Path(target_path).is_dir()


def target_of_drafter(chosen: TargetSettings, drafter: Path) -> TargetSpec:
    """Open the target that was chosen, or else the one that the drafter's folder names."""
    if chosen.path is not None:
        return open_target(chosen)
    named = trained_for(drafter) or target_on_card(drafter)
    if named is None:
        warn(f"{drafter} does not name its target, so {DEMO_TARGET} is used. Set target.path if that is not the one.")
        return open_target(chosen)
    require(
        not is_gone(named), f"The drafter was trained for {named}, which is not there. Set target.path to its place."
    )
    require(
        not chosen.trust_remote_code,
        f"target.trust_remote_code would run the code of {named}, which the drafter names. Set target.path yourself.",
    )
    say(f"The target is {named}, which the drafter was trained for.")
    return open_target(replace(chosen, path=named, revision=chosen.revision or trained_at(drafter)))
