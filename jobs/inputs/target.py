"""From settings to the target."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import is_offline_mode

from actors.engines.registry import ENGINES, SERVERS
from jobs.config.schema import DEMO_TARGET, PlanSettings, Settings, TargetSettings
from jobs.folders.paths import is_rays_copy, real_path
from jobs.migrations.checkpoints import has_fingerprint
from jobs.reporting.console import say, warn
from pipeline.errors import UserError, require
from pipeline.hub import ModelFiles, looks_like_hub_id
from pipeline.serving.origin import MERGED_TARGET, Origin
from pipeline.target.adapter import base_of, is_adapter
from pipeline.target.spec import TargetSpec, find_target, read_target
from pipeline.target.vocabulary import locate_vocabulary

SPARE_POSITIONS = 8  # SGLang keeps this many between the longest sequence and the target's limit


def check_engine_settings(chosen: TargetSettings) -> None:
    servers = " or ".join(name for name, engine in ENGINES.items() if engine.is_server)
    require(
        ENGINES[chosen.engine].is_server or (chosen.tensor_parallel == 1 and not chosen.options),
        "target.tensor_parallel and target.options are for a serving engine. "
        f"Set target.engine={servers}, or leave them out.",
    )


def open_target(chosen: TargetSettings, with_weights: bool = True) -> TargetSpec:
    check_engine_settings(chosen)
    path = chosen.path or DEMO_TARGET
    files = find_target(path, chosen.revision)
    if files.commit:
        say(f"{path} is at commit {files.commit}.")
    if files.hub_error and not is_offline_mode():
        warn(f"The Hub could not be asked about {path} ({files.hub_error}), so only its cached files are used.")
    target = read_target(path, chosen.trust_remote_code, chosen.revision, with_weights)
    if with_weights:
        if target.adapter:
            say(f"The adapter is merged into its base model in {target.path}.")
        locate_vocabulary(target)
    return target


def as_served(target: TargetSpec, settings: Settings) -> TargetSpec:
    """Give the target the serving engine's way to join text parts: plan.serve_with's, or else target.engine's."""
    is_unplanned = settings.plan.serve_with == PlanSettings().serve_with and settings.target.engine in SERVERS
    server = SERVERS[settings.target.engine if is_unplanned else settings.plan.serve_with]
    return replace(target, part_separator=server.part_separator)


def is_gone(target_path: str) -> bool:
    return not looks_like_hub_id(target_path) and not Path(target_path).is_dir()


def target_of_drafter(chosen: TargetSettings, origin: Origin, drafter: Path) -> TargetSpec:
    """Open the target that was chosen, or else the one that the drafter names, and compare it with the drafter's."""
    if chosen.path is None:
        target = _named_target(chosen, origin, drafter)
    else:
        target = open_target(replace(chosen, revision=revision_for(chosen, origin)))
    named = target.source.name
    is_chosen = chosen.path is not None or chosen.revision is not None
    is_other = origin.target_fingerprint is not None and not has_fingerprint(target, origin.target_fingerprint)
    require(
        is_chosen or not is_other,
        f"{named} has changed since the drafter was made for it: its weights or config differ. Put that target "
        f"back, or give its present place as target.path. To go on with the changed one, set target.path={named}.",
    )
    if is_retargeted(origin, target):
        warn(f"The drafter was trained for another target: the weights or config of {named} differ from that one's.")
    elif is_other and origin.trained_for is None:
        warn(f"The drafter was exported for another target: the weights or config of {named} differ from that one's.")
    elif not is_chosen:
        say(f"The target is {named}, which the drafter {'was trained for' if origin.trained_for else 'names'}.")
    return target


def is_retargeted(origin: Origin, target: TargetSpec) -> bool:
    return origin.trained_for is not None and not has_fingerprint(target, origin.trained_for)


def revision_for(chosen: TargetSettings, origin: Origin) -> str | None:
    """Return the chosen revision, or else the drafter's commit if the target is the one that the drafter names."""
    return chosen.revision or (origin.target_revision if chosen.path in (None, origin.target) else None)


def kept_merge(chosen: TargetSettings, origin: Origin, drafter: Path) -> TargetSpec | None:
    """Open the merged model in the drafter's folder, but only if its adapter or that one's base cannot be found."""
    named, merged = str(origin.target), drafter / MERGED_TARGET
    if not merged.is_dir():
        return None
    try:
        if is_adapter(files := find_target(named, origin.target_revision)):
            base_of(files)
    except UserError:
        say(f"The adapter {named} or its base cannot be found, so the merged model in {merged} is used instead.")
        target = open_target(replace(chosen, path=str(merged), revision=None))
        return replace(target, adapter=ModelFiles(named, commit=origin.target_revision))
    return None


def _named_target(chosen: TargetSettings, origin: Origin, drafter: Path) -> TargetSpec:
    named = origin.target
    if named is None:
        raise UserError(f"{drafter} does not name its target. Set target.path to the model that it was trained for.")
    require(
        not chosen.trust_remote_code,
        f"target.trust_remote_code would run the code of {named}, which the drafter names. Set target.path yourself.",
    )
    if origin.target_is_adapter and chosen.revision is None and (target := kept_merge(chosen, origin, drafter)):
        return target
    require(
        not is_gone(named), f"The drafter was trained for {named}, which is not there. Set target.path to its place."
    )
    require(
        not (Path(named).is_dir() and is_rays_copy(real_path(named))),
        f"The drafter names {named}, in Ray's temporary copy of the working directory. Set target.path to the model.",
    )
    return open_target(replace(chosen, path=named, revision=revision_for(chosen, origin)))
