"""From settings to the drafter that a run starts with."""

from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from jobs.config.schema import DEFAULT_KIND, DEFAULT_LAYERS, DEFAULT_PROPOSALS, DrafterSettings, Settings
from jobs.config.validation import explain
from jobs.config.values import close_key
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.derive import choose_mask_token, derive_config, option_names
from pipeline.drafters.dfly import with_narrow_correction
from pipeline.drafters.registry import config_type
from pipeline.errors import UserError, require
from pipeline.serving.folder import find_drafter, read_drafter_config
from pipeline.target.spec import TargetSpec
from pipeline.training.initialisation import warm_config
from pipeline.training.quick_start import quick_taps


def choose_drafter(settings: Settings, target: TargetSpec) -> DrafterConfig:
    """Read no weights. For a target of which only the config is known, the mask token is arbitrary."""
    chosen = settings.drafter
    train = settings.train
    if train.init_from is not None:
        folder = find_drafter(train.init_from, "train.init_from").fetch(["config.json"])
        stored = read_drafter_config(folder, target, "train.init_from", chosen.proposals)
        kind = chosen.kind or stored.kind
        return warm_config(stored, kind, target, _checked_options(chosen, kind))
    kind = chosen.kind or DEFAULT_KIND
    options = _checked_options(chosen, kind)
    options.setdefault("proposals", DEFAULT_PROPOSALS)
    if "layer_types" not in options:
        options.setdefault("layers", DEFAULT_LAYERS)
    if train.quick_start and target.depth > 1:
        options.setdefault("taps", quick_taps(target.depth))
    if "mask_token_id" not in options:
        options["mask_token_id"] = choose_mask_token(target, target.tokenizer())[0] if target.describing_digests else 0
    config = derive_config(kind, target, **options)
    return with_narrow_correction(config) if train.narrow_correction else config


def _checked_options(chosen: DrafterSettings, kind: str) -> dict[str, Any]:
    """Return the options that were set, each checked against its type in this drafter's config."""
    known = option_names(kind)
    types = {"layers": int, **get_type_hints(config_type(kind))}
    options = {}
    for name, value in chosen.given().items():
        if name == "kind":
            continue
        close = close_key(name, known)
        hint = f"Did you mean {close}?" if close else "Add --help --all to the command to list its settings."
        require(name in known, f"{kind} has no setting drafter.{name}. {hint}")
        try:
            options[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise UserError(explain(error, f"drafter.{name}")) from error
    return options
