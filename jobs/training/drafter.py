"""From settings to the drafter that a run starts with."""

from dataclasses import replace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from jobs.config.schema import DrafterSettings, TrainSettings
from jobs.config.values import close_key, explain
from jobs.folders.paths import existing_path
from jobs.reporting.console import say, warn
from pipeline.drafters.config import SIZES, DrafterConfig
from pipeline.drafters.derive import SHARED_WITH_TARGET, choose_mask_token, derive_config, option_names
from pipeline.drafters.dfly import with_narrow_correction
from pipeline.drafters.registry import config_type, drafter_types
from pipeline.errors import UserError, require
from pipeline.serving.folder import find_drafter, read_drafter, read_drafter_config
from pipeline.target.spec import TargetSpec
from pipeline.training.initialisation import Initialisation, warm_config
from pipeline.training.schedule import Schedule

DEFAULT_KIND = "dfly"
DEFAULT_LAYERS = 2
DEFAULT_PROPOSALS = 6


def choose_initialisation(
    chosen: DrafterSettings,
    train: TrainSettings,
    target: TargetSpec,
    seed: int,
    began_with: DrafterConfig | None = None,
) -> Initialisation:
    source = commit = None
    if train.init_from is None:
        config, why_this_mask = _new_config(chosen, train, target)
    else:
        files = find_drafter(existing_path(train.init_from), "train.init_from")
        source, commit = files.name, files.commit
        inherited = read_drafter(source, target, "train.init_from", chosen.proposals)
        require(
            inherited.draft_vocabulary is None,
            "train.init_from has a smaller vocabulary, and training needs the whole. "
            "Export its checkpoint again without export.draft_vocabulary.",
        )
        stored = inherited.config
        kind = chosen.kind or stored.kind
        config = warm_config(stored, kind, target, _checked_options(chosen, kind))
        why_this_mask = "as in train.init_from"
    if began_with is not None:
        config = _with_sizes_of(began_with, config, chosen)
    say(
        f"Drafter: {config.kind}, {len(config.layer_types)} layer(s), {config.proposals} proposals, "
        f"taps {list(config.taps)}, mask token {config.mask_token_id} ({why_this_mask})."
    )
    if config.sliding_window is not None and config.sliding_window < config.block_size:
        warn(
            f"drafter.sliding_window={config.sliding_window} is shorter than a block of {config.block_size}. Engines "
            "disagree on what such a layer sees to its right, so some will serve it differently from how it trains."
        )
    return Initialisation(config, target, seed, source, train.copy_target_layers, commit)


def config_from_sizes(chosen: DrafterSettings, train: TrainSettings, target: TargetSpec) -> DrafterConfig:
    """Return the config as far as it is known without a tokenizer or any weights. Its mask token is arbitrary."""
    if train.init_from is None:
        return _new_config(replace(chosen, mask_token_id=chosen.mask_token_id or 0), train, target)[0]
    folder = find_drafter(existing_path(train.init_from), "train.init_from").fetch(["config.json"])
    stored = read_drafter_config(folder, target, "train.init_from", chosen.proposals)
    kind = chosen.kind or stored.kind
    return warm_config(stored, kind, target, _checked_options(chosen, kind))


def _with_sizes_of(earlier: DrafterConfig, config: DrafterConfig, chosen: DrafterSettings) -> DrafterConfig:
    """Keep the sizes that were derived when the run began, whatever would be derived today."""
    if earlier.hidden_size != config.hidden_size:  # another target, which is refused by name later
        return config
    derived = {*SIZES, "rope_parameters"} - {*SHARED_WITH_TARGET, *chosen.given()}
    return replace(config, **{name: getattr(earlier, name) for name in derived})


def check_own_terms(schedule: Schedule) -> None:
    known = [term for model in drafter_types().values() for term in model.own_terms]
    for stage in schedule.stages.values():
        for name in stage.own_terms:
            require(name in known, f"schedule: no drafter has the loss '{name}'. Choose from {', '.join(known)}.")


def _new_config(chosen: DrafterSettings, train: TrainSettings, target: TargetSpec) -> tuple[DrafterConfig, str]:
    """Return the config, and why it has the mask token that it has."""
    kind = chosen.kind or DEFAULT_KIND
    options = _checked_options(chosen, kind)
    options.setdefault("proposals", DEFAULT_PROPOSALS)
    if "layer_types" not in options:
        options.setdefault("layers", DEFAULT_LAYERS)
    why_this_mask = "as set"
    if "mask_token_id" not in options:
        options["mask_token_id"], why_this_mask = choose_mask_token(target, target.tokenizer())
    config = derive_config(kind, target, **options)
    return with_narrow_correction(config) if train.narrow_correction else config, why_this_mask


def _checked_options(chosen: DrafterSettings, kind: str) -> dict[str, Any]:
    """Return the options that were set, each checked against its type in this drafter's config."""
    known = option_names(kind)
    types = {"layers": int, **get_type_hints(config_type(kind))}
    options = {}
    for name, value in chosen.given().items():
        if name == "kind":
            continue
        close = close_key(name, known)
        hint = f"Did you mean {close}?" if close else "Add --help to the command to list its settings."
        require(name in known, f"{kind} has no setting drafter.{name}. {hint}")
        try:
            options[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise UserError(explain(error, f"drafter.{name}")) from error
    return options
