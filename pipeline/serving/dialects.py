"""Read a drafter's config.json, whichever project wrote it."""

from typing import Any

from pipeline.drafters.config import CAUSAL_BY_TYPE, FULL, SLIDING, DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.errors import UserError, require
from pipeline.options import MOST_LAYERS
from pipeline.target.spec import ROPE_TYPES, TargetSpec, inherited_rope

FORMAT_KEY = "blockdraft_format"
FORMAT_VERSION = 1
# Settings of other projects that change the forward pass, each with the one value that we compute.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "markov_head_type": "vanilla",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "attention_value_scale": 1,
    "attention_mode": "gqa",
    "context_kv": "shared",
    "pure_draft_prefix_len": 0,
}
# Switches of other projects for parts that we do not compute. Each has to be absent, false or empty.
ABSENT = (
    *("attention_sink_bias", "add_swa_attention_sink_bias", "mlp_bias", "use_attn_output_gate", "gating"),
    *("attention_modes", "full_attention_type", "q_lora_rank", "kv_lora_rank"),
    *("clip_attn_output", "clip_mlp_output", "use_gemma_norm", "zero_centered_gamma", "use_hc", "use_final_hc_mixer"),
    *("conditional_head", "corrector", "layer_fusion", "layer_fusion_tap_norm", "mtp_t1_residual"),
    *("has_own_lm_head", "quantization_config"),
)


def _config_type(values: dict[str, Any]) -> type[DrafterConfig]:
    architecture = (values.get("architectures") or [None])[0]
    types = list(drafter_types())
    variant = values.get("model_arch") or values.get("projector_type")
    require(
        variant is None or variant in [candidate.kind for candidate in types],
        f"Its {'model_arch' if 'model_arch' in values else 'projector_type'} is {variant}, which is not a drafter that "
        f"we read. Give one of {', '.join(sorted(candidate.kind for candidate in types))}.",
    )
    # An old spelling of DFly has DSpark's architecture, so the more specific keys come first.
    for name in (
        values.get("model_arch"),
        values.get("speculators_model_type"),
        values.get("projector_type"),
        architecture,
        values.get("model_type"),
    ):
        for candidate in types:
            if name in (
                candidate.kind,
                candidate.architecture,
                f"{candidate.__name__.removesuffix('Config')}DraftModel",
            ):
                return candidate
    known = ", ".join(sorted(candidate.architecture for candidate in types))
    raise UserError(f"Its architecture is {architecture}, which is not a drafter that we read. Give one of {known}.")


def _from_speculators(values: dict[str, Any]) -> dict[str, Any]:
    layer = values["transformer_layer_config"]
    require(
        values.get("draft_vocab_size") in (None, layer.get("vocab_size")),
        "Its draft_vocab_size is reduced, so it has a head of its own. Use a drafter with the full vocabulary.",
    )
    values = {**values, **layer, "speculators_model_type": values["speculators_model_type"]}
    if values.get("aux_hidden_state_layer_ids"):
        values["target_layer_ids"] = [layer_id - 1 for layer_id in values["aux_hidden_state_layer_ids"]]
    if values.get("sliding_window_non_causal"):
        values["is_causal"] = False
    return values


def _proposals(values: dict[str, Any], config_type: type[DrafterConfig], given: int | None) -> int:
    if values.get("block_size") is None:
        if given is None:
            raise UserError(
                "It does not say its block_size. Set drafter.proposals to the number of tokens it proposes."
            )
        return given
    anchor_predicts = "sample_from_anchor" in config_type.own_options() and values.get("sample_from_anchor", True)
    for_dspark_worker = (
        config_type.stores_proposals
        and values.get("model_type") == "qwen3"
        and values.get("markov_rank")
        and not (values.get("model_arch") or values.get("speculators_model_type"))
    )
    if anchor_predicts or for_dspark_worker:
        return values["block_size"]
    return values["block_size"] - 1  # it counts the anchor


def parse_config(stored: dict[str, Any], target: TargetSpec, proposals: int | None = None) -> DrafterConfig:
    """Read the config, and refuse a mismatch with the target. `proposals` fills in for a missing block size."""
    require(
        stored.get(FORMAT_KEY, 1) <= FORMAT_VERSION,
        "It was exported by a newer blockdraft. Upgrade blockdraft to read it.",
    )
    values = {**stored, **(stored.get("dflash_config") or {})}
    if "transformer_layer_config" in values:
        values = _from_speculators(values)
    values = {name: value for name, value in values.items() if value is not None}
    config_type = _config_type(values)
    if values.get("model_type") == "dspark":  # AngelSpec trains even DSpark with the anchor silent
        values.setdefault("sample_from_anchor", False)
    if "shift_label" in values:  # another name for it
        values["sample_from_anchor"] = values["shift_label"]
    _check_computable(values, config_type)
    for name in ("target_layer_ids", "mask_token_id", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        require(name in values, f"Its config.json has no {name}. Add the value that it was trained with.")
    require(values["num_attention_heads"] > 0, "Its num_attention_heads is not above 0. Mend its config.json.")
    require(values["num_hidden_layers"] <= MOST_LAYERS, "Its num_hidden_layers cannot be right. Mend its config.json.")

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

    layer_types, is_causal = _attention(values)
    return config_type(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=values["intermediate_size"],
        num_attention_heads=values["num_attention_heads"],
        num_key_value_heads=values.get("num_key_value_heads", values["num_attention_heads"]),
        head_dim=values.get("head_dim", target.hidden_size // values["num_attention_heads"]),
        rms_norm_eps=values.get("rms_norm_eps", 1e-6),
        max_position_embeddings=values.get("max_position_embeddings", target.max_position_embeddings),
        rope_parameters=inherited_rope(values.get("rope_scaling") or values.get("rope_parameters"), _theta(values)),
        target_depth=target.depth,
        taps=tuple(values["target_layer_ids"]),
        mask_token_id=values["mask_token_id"],
        proposals=_proposals(values, config_type, proposals),
        layer_types=layer_types,
        sliding_window=values.get("swa_window_size", values.get("sliding_window")) if SLIDING in layer_types else None,
        is_causal=is_causal,
        **{name: values[name] for name in config_type.own_options() if name in values},
    )


def _check_computable(values: dict[str, Any], config_type: type[DrafterConfig]) -> None:
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    values = {**values, **rope}
    fixed = dict(FIXED)
    if FORMAT_KEY not in values:  # others train the head of a smaller vocabulary, and we keep rows of the target's
        fixed["draft_vocab_size"] = values.get("vocab_size")
    if "sample_from_anchor" not in config_type.own_options():
        fixed |= {"shift_label": False, "sample_from_anchor": False}
    for name, usual in fixed.items():
        require(values.get(name, usual) == usual, f"Its {name} is {values.get(name)}. We can only load {usual}.")
    for name in ABSENT:
        require(not values.get(name), f"Its {name} is {values.get(name)}. We can only load drafters without that.")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    require(rope_type in ROPE_TYPES, f"Its rope_type is {rope_type}. We can only load {', '.join(ROPE_TYPES)}.")


def _attention(values: dict[str, Any]) -> tuple[tuple[str, ...], bool | None]:
    """Return each layer's type, and the causality where it is not that of the type."""
    layers = range(values["num_hidden_layers"])
    # Without layer types, a Qwen3 config lets the layers from max_window_layers on slide.
    first_sliding = values.get("max_window_layers", 28) if values.get("use_sliding_window") else len(layers)
    layer_types = tuple(values.get("layer_types") or [SLIDING if layer >= first_sliding else FULL for layer in layers])
    stated = {values[name] for name in ("is_causal", "causal") if name in values}
    require(len(stated) < 2, "Its is_causal and causal disagree, and so do engines. Keep the one it was trained with.")
    is_causal = next(iter(stated), None)
    if values.get(CAUSAL_BY_TYPE) and all(is_causal == (layer == SLIDING) for layer in layer_types):
        is_causal = None
    if values.get("use_swa") and SLIDING not in layer_types:  # every layer then slides, and sees its whole block
        return (SLIDING,) * len(layers), bool(is_causal)
    return layer_types, is_causal


def _theta(values: dict[str, Any]) -> float | None:
    return values.get("rope_theta") or values.get("rope_parameters", {}).get("rope_theta")
