"""Read a drafter's config.json, whichever project wrote it. Each key is read, known to be harmless, or refused."""

from collections.abc import Callable, Collection
from typing import Any

from pipeline.drafters.config import CAUSAL_BY_TYPE, FULL, SIZES, SLIDING, DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.errors import UserError, require
from pipeline.options import MOST_LAYERS
from pipeline.serving import origin
from pipeline.serving.known import FIXED, HARMLESS_IN_ROPE, OFF, is_harmless_key
from pipeline.target.spec import ROPE_TYPES, TargetSpec, inherited_rope

FORMAT_KEY = "blockdraft_format"
FORMAT_VERSION = 1
SECTIONS = ("dflash_config", "dspark_config")
LAYER_SECTION = "transformer_layer_config"  # speculators'
# The keys that say which drafter it is. An old spelling of DFly has DSpark's architecture, so the order matters.
NAMING = ("model_arch", "speculators_model_type", "projector_type", "architectures", "model_type")
MODEL_TYPES = ("qwen3", "llama", "speculator_model")  # under any of these as `model_type`, the layers are Qwen3's
# Other projects' names for our keys, each with the conversion of its value. None says nothing.
SPELLINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(("causal", "causal_head", "dflash_query_causal"), ("is_causal", lambda value: value)),
    "sliding_window_non_causal": ("is_causal", lambda value: False if value else None),
    "shift_label": ("sample_from_anchor", lambda value: value),
    "use_confidence_head": ("enable_confidence_head", lambda value: value),
    **dict.fromkeys(
        ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"),
        ("target_layer_ids", lambda ids: [layer_id - 1 for layer_id in ids]),
    ),
}
READ = {
    *(*SECTIONS, LAYER_SECTION, *NAMING, *SPELLINGS, *SIZES, *origin.KEYS, FORMAT_KEY, CAUSAL_BY_TYPE),
    *("num_hidden_layers", "block_size", "target_layer_ids", "mask_token_id", "draft_vocab_size"),
    *("num_target_layers", "target_num_hidden_layers", "target_hidden_size"),
    *("rope_theta", "rope_parameters", "rope_scaling", "layer_types", "is_causal"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "use_swa", "swa_window_size"),
}
READ_IN_ROPE = {
    *("rope_type", "rope_theta", *(name for names in ROPE_TYPES.values() for name in names)),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
}


def flat_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of all sections under our names, without nulls. A section wins over the top level."""
    layer = {name: value for name, value in (stored.get(LAYER_SECTION) or {}).items() if name != "architectures"}
    sections = (stored, layer, *(stored.get(name) or {} for name in SECTIONS))
    values = {name: value for section in sections for name, value in section.items() if value is not None}
    for theirs, (ours, convert) in SPELLINGS.items():
        if theirs in values and (value := convert(values[theirs])) is not None:
            require(
                values.setdefault(ours, value) == value,
                f"Its {ours} and {theirs} disagree, and so do engines. Keep the one that it was trained with.",
            )
    return values


def parse_config(stored: dict[str, Any], target: TargetSpec, proposals: int | None = None) -> DrafterConfig:
    """Read the config, and refuse a mismatch with the target. `proposals` fills in for a missing block size."""
    require(
        stored.get(FORMAT_KEY, 1) <= FORMAT_VERSION,
        "It was exported by a newer blockdraft. Upgrade blockdraft to read it.",
    )
    values = flat_values(stored)
    config_type = _config_type(values)
    rope = _rope(values)
    _check_computable({**values, **rope}, config_type)
    for name in ("target_layer_ids", "mask_token_id", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        require(name in values, f"Its config.json has no {name}. Add the value that it was trained with.")
    require(values["num_attention_heads"] > 0, "Its num_attention_heads is not above 0. Mend its config.json.")
    require(values["num_hidden_layers"] <= MOST_LAYERS, "Its num_hidden_layers cannot be right. Mend its config.json.")
    _check_fits(values, target)

    options = _own_options(values, config_type)
    layer_types, is_causal = _attention(values)
    config = config_type(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=values["intermediate_size"],
        num_attention_heads=values["num_attention_heads"],
        num_key_value_heads=values.get("num_key_value_heads", values["num_attention_heads"]),
        head_dim=values.get("head_dim", target.hidden_size // values["num_attention_heads"]),
        rms_norm_eps=values.get("rms_norm_eps", 1e-6),
        # No weight depends on this, and engines crash at positions past it.
        max_position_embeddings=max(values.get("max_position_embeddings", 0), target.max_position_embeddings),
        rope_parameters=inherited_rope(rope),
        target_depth=target.depth,
        taps=tuple(values["target_layer_ids"]),
        mask_token_id=values["mask_token_id"],
        proposals=_proposals(values, config_type, options.get("sample_from_anchor", False), proposals),
        layer_types=layer_types,
        sliding_window=values.get("swa_window_size", values.get("sliding_window")) if SLIDING in layer_types else None,
        is_causal=is_causal,
        **options,
    )
    _check_all_known(values, rope, config)
    return config


def _config_type(values: dict[str, Any]) -> type[DrafterConfig]:
    """Every key that names a drafter has to name one that we know."""
    types: dict[str, type[DrafterConfig]] = {}
    for candidate in drafter_types():
        stem = candidate.__name__.removesuffix("Config")
        names = (candidate.kind, f"qwen3_{candidate.kind}", f"{stem}DraftModel", f"{stem}Speculator")
        types |= dict.fromkeys((candidate.architecture, *names), candidate)
    named = {**values, "architectures": next(iter(values.get("architectures", ())), None)}
    found = []
    for key in NAMING:
        name = named.get(key)
        if name is not None and not (key == "model_type" and name in MODEL_TYPES):
            known = sorted(one.architecture if key == "architectures" else one.kind for one in drafter_types())
            require(
                name in types,
                f"Its {key.removesuffix('s')} is {name}, which is not a drafter that we read. "
                f"Give one of {', '.join(known)}.",
            )
            found.append(types[name])
    require(found, "Its config.json does not say which drafter it is. Add its architectures.")
    return found[0]


def _rope(values: dict[str, Any]) -> dict[str, Any]:
    """Join the three places in which RoPE may be set."""
    rope = {"rope_theta": values["rope_theta"]} if "rope_theta" in values else {}
    for key in ("rope_parameters", "rope_scaling"):
        rope_type = rope.pop("rope_type", "default")
        for name, value in (values.get(key) or {}).items():
            if value is not None:
                require(
                    rope.setdefault(name, value) == value,
                    f"Its {name} is {rope[name]}, but {value} in {key}. Keep the one that it was trained with.",
                )
        old_spelling = rope.pop("type", rope_type)
        rope.setdefault("rope_type", old_spelling)
    kind = rope["rope_type"]
    require(kind in ROPE_TYPES, f"Its rope_type is {kind}. We can only load {', '.join(ROPE_TYPES)}.")
    return rope


def _check_computable(values: dict[str, Any], config_type: type[DrafterConfig]) -> None:
    fixed = dict(FIXED)
    if FORMAT_KEY not in values:  # others train the head of a smaller vocabulary, and we keep rows of the target's
        fixed["draft_vocab_size"] = (values.get("vocab_size"),)
    if "sample_from_anchor" not in config_type.own_options():
        fixed |= {"shift_label": OFF, "sample_from_anchor": OFF}
    for name, usual in fixed.items():
        able = "drafters without that" if usual is OFF else " or ".join(map(str, usual))
        require(name not in values or values[name] in usual, f"Its {name} is {values.get(name)}. We load only {able}.")


def _check_fits(values: dict[str, Any], target: TargetSpec) -> None:
    depth = values.get("target_num_hidden_layers", values.get("num_target_layers", target.depth))
    if "target_num_hidden_layers" not in values and depth == len(values["target_layer_ids"]):
        depth = target.depth  # AngelSpec counts taps under this name
    for name, theirs, ours in (
        ("hidden_size", values.get("hidden_size"), target.hidden_size),
        ("target_hidden_size", values.get("target_hidden_size", target.hidden_size), target.hidden_size),
        ("vocab_size", values.get("vocab_size"), target.vocab_size),
        ("num_target_layers", depth, target.depth),
    ):
        require(
            theirs == ours, f"Its {name} is {theirs} but the target's is {ours}. Use the target it was trained for."
        )


def _check_all_known(values: dict[str, Any], rope: dict[str, Any], config: DrafterConfig) -> None:
    # Another kind's options are of parts with weights, and weights that have no place are refused in their turn.
    options = {name for candidate in drafter_types() for name in candidate.own_options()}
    unknown = _others(values, {*READ, *FIXED, *filter(is_harmless_key, values), *options, *config.to_json()})
    if FORMAT_KEY not in values:  # ours hold whatever the target's RoPE does
        unknown |= _others(rope, {*READ_IN_ROPE, *FIXED, *HARMLESS_IN_ROPE})
    named = ", and its ".join(f"{name} is {str(value)[:40]}" for name, value in unknown.items())
    require(
        not unknown,
        f"Its {named}. We do not know what that changes, so we might compute something else than was trained. "
        "If it changes nothing in the drafter's forward pass, delete it from a copy of config.json.",
    )


def _others(values: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in known}


def _own_options(values: dict[str, Any], config_type: type[DrafterConfig]) -> dict[str, Any]:
    options = {name: values[name] for name in config_type.own_options() if name in values}
    if "sample_from_anchor" in config_type.own_options():
        is_silent = values.get("model_type") == "dspark" or _is_of_speculators(values)  # the first is AngelSpec
        options.setdefault("sample_from_anchor", not is_silent)
    if options.get("markov_rank") == 0:  # engines insist on a bias, so it gets one that is zero
        options |= {"markov_rank": 1, "confidence_head_with_markov": False}
    return options


def _is_of_speculators(values: dict[str, Any]) -> bool:
    return bool(values.keys() & {LAYER_SECTION, "speculators_model_type", "speculators_config"})


def _proposals(
    values: dict[str, Any], config_type: type[DrafterConfig], anchor_predicts: bool, given: int | None
) -> int:
    if "block_size" not in values:
        if given is None:
            raise UserError(
                "It does not say its block_size. Set drafter.proposals to the number of tokens it proposes."
            )
        return given
    for_dspark_worker = (
        config_type.stores_proposals
        and values.get("model_type") == "qwen3"
        and values.get("markov_rank")
        and not (values.keys() & {"model_arch", "shift_label"} or _is_of_speculators(values))
    )
    if anchor_predicts or for_dspark_worker:
        return values["block_size"]
    return values["block_size"] - 1  # it counts the anchor


def _attention(values: dict[str, Any]) -> tuple[tuple[str, ...], bool | None]:
    """Return each layer's type, and the causality where it is not that of the type."""
    layers = range(values["num_hidden_layers"])
    # Without layer types, a Qwen3 config lets the layers from max_window_layers on slide.
    first_sliding = values.get("max_window_layers", 28) if values.get("use_sliding_window") else len(layers)
    layer_types = tuple(values.get("layer_types") or [SLIDING if layer >= first_sliding else FULL for layer in layers])
    require(
        SLIDING not in layer_types or values.get("use_sliding_window", True) or values.get("use_swa"),
        "Its use_sliding_window is false, but its layer_types slide. Keep the one that it was trained with.",
    )
    is_causal = values.get("is_causal")
    if values.get(CAUSAL_BY_TYPE) and all(is_causal == (layer == SLIDING) for layer in layer_types):
        is_causal = None
    if values.get("use_swa") and SLIDING not in layer_types:  # every layer then slides, and sees its whole block
        return (SLIDING,) * len(layers), bool(is_causal)
    return layer_types, is_causal
