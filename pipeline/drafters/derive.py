"""Work out a drafter's config from its target, so that nobody writes one by hand."""

import math
import re
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.drafters.config import FULL, SLIDING, DrafterConfig
from pipeline.drafters.registry import config_type
from pipeline.errors import UserError, require
from pipeline.target.spec import ROPE_TYPES, TargetSpec, inherited_rope

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SHARED_WITH_TARGET = ("vocab_size", "hidden_size", "target_depth")
SERVED_HEAD_SIZES = (8, 16, 32, 64, 128)
WIDEST_KEYS = 2048  # a drafter's cache takes memory from the target's
# Tokens that a chat template writes only for some conversations.
CHAT_WORDS = re.compile(r"tool|think|func|image|vision|video|audio|start|end_|_end|inst|sys|user|assistant", re.I)


def default_taps(depth: int) -> tuple[int, ...]:
    """Choose up to five layers, evenly spaced from 1 to depth - 3."""
    require(depth >= 2, "The target has a single layer, and the last layer cannot be tapped. Use a deeper target.")
    if depth < 4:
        return (depth - 2,)
    return tuple(sorted({round(tap) for tap in np.linspace(1, depth - 3, 5).tolist()}))


def default_sizes(target: TargetSpec) -> dict[str, Any]:
    """Take the target's sizes where they suit a dense layer with plain attention, or else the usual ones."""
    shared = ("vocab_size", "hidden_size", "rms_norm_eps", "max_position_embeddings")
    return {**{name: getattr(target, name) for name in shared}, **_heads(target), "intermediate_size": _width(target)}


def _heads(target: TargetSpec) -> dict[str, int]:
    heads = target.num_attention_heads
    key_value_heads = target.num_key_value_heads
    head_dim = target.head_dim
    is_usual = head_dim in SERVED_HEAD_SIZES and 0 < key_value_heads * head_dim <= WIDEST_KEYS
    if target.has_latent_attention or not is_usual or heads % key_value_heads:
        # Powers of two divide among any usual number of GPUs. From a hidden size of 2,560 on, this gives Qwen3-8B's.
        head_dim = max(size for size in SERVED_HEAD_SIZES if size <= max(8, target.hidden_size / 4))
        heads = min(32, 2 ** math.ceil(math.log2(max(4, target.hidden_size / head_dim))))
        key_value_heads = heads // 4
    return {"num_attention_heads": heads, "num_key_value_heads": key_value_heads, "head_dim": head_dim}


def _width(target: TargetSpec) -> int:
    """In a mixture of experts, the config's width may be one expert's, or that of a few very wide dense layers."""
    hidden = target.hidden_size
    width = target.intermediate_size
    is_usual = 2 * hidden <= width <= 4 * hidden
    if width and (is_usual or not target.has_experts):
        return width
    return 3 * hidden if hidden < 6144 else 2 * hidden


def choose_mask_token(target: TargetSpec, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, str]:
    """Return an existing embedding row that chats do not use, and why it was chosen."""
    if tokenizer.mask_token_id is not None and tokenizer.mask_token_id < target.vocab_size:
        return tokenizer.mask_token_id, "the tokenizer's mask token"
    spare = max(tokenizer.get_vocab().values()) + 1
    if spare < target.vocab_size:
        return spare, "an embedding row that the tokenizer never produces"
    used = {*target.stop_ids, tokenizer.bos_token_id, tokenizer.unk_token_id}
    for token_id, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True):
        in_chats = token.content in str(tokenizer.chat_template) or CHAT_WORDS.search(token.content)
        if token.special and token_id < target.vocab_size and token_id not in used and not in_chats:
            return token_id, f"the special token {token.content}, which chats do not use"
    raise UserError("The target has no spare token to use as the mask. Set drafter.mask_token_id to a rare token's id.")


def _chosen_rope(rope: dict[str, Any]) -> dict[str, Any]:
    kind = rope["rope_type"]
    require(
        kind in list(ROPE_TYPES), f"drafter.rope_parameters has the type '{kind}'. Use one of {', '.join(ROPE_TYPES)}."
    )
    theta = rope["rope_theta"]
    is_valid = isinstance(theta, int | float) and theta > 0
    require(is_valid, f"drafter.rope_parameters.rope_theta is {theta}. Set it above 0.")
    return inherited_rope(rope)


def option_names(kind: str) -> list[str]:
    """List what `derive_config` lets a user set."""
    return ["layers", *(field.name for field in fields(config_type(kind)) if field.name not in SHARED_WITH_TARGET)]


def derive_config(kind: str, target: TargetSpec, **options: Any) -> DrafterConfig:
    """Take the options that are absent or None from the target. `proposals` and `mask_token_id` are required."""
    options = {name: value for name, value in options.items() if value is not None}
    layers = options.pop("layers", None)
    layer_types = options.pop("layer_types", [SLIDING if "sliding_window" in options else FULL] * (layers or 0))
    require(layer_types, "drafter.layers must be 1 or more.")
    require(
        layers in (None, len(layer_types)),
        f"drafter.layer_types names {len(layer_types)} layers and drafter.layers is {layers}. Make them agree.",
    )
    rope = _chosen_rope({**target.rope_parameters, **options.pop("rope_parameters", {})})
    taps = tuple(options.pop("taps")) if "taps" in options else default_taps(target.depth)
    values = {**default_sizes(target), **options}
    return config_type(kind)(
        **values, rope_parameters=rope, taps=taps, layer_types=tuple(layer_types), target_depth=target.depth
    )
