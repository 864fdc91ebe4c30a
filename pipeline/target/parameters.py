"""A target's parameters by name: as Transformers builds them, or else roughly, from the usual keys of its config."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from pipeline.target.config import TargetConfig, Values, count_in
from pipeline.target.loading import empty_model, text_decoder
from pipeline.target.spec import EXPERT_COUNTS, TargetSpec

# A table is an embedding or a head. The tower is all that lies beside the text model, for images or for sound.
Role = Literal["table", "matrix", "experts", "other", "tower"]


@dataclass(frozen=True)
class Part:
    name: str  # of its module
    count: int
    role: Role


def target_parts(target: TargetSpec, config: TargetConfig) -> list[Part]:
    model = empty_model(config.stored)
    return _counted_parts(target, config) if model is None else _built_parts(model, target)


def _built_parts(model: Any, target: TargetSpec) -> list[Part]:
    text = set(text_decoder(model).modules())
    head = model.get_output_embeddings()
    experts = count_in(model.config.get_text_config().to_dict(), *EXPERT_COUNTS)
    parts = []
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        module = model.get_submodule(path)
        is_stacked = parameter.ndim == 3 and len(parameter) == experts
        role: Role = "matrix" if isinstance(module, nn.Linear) and parameter.ndim == 2 else "other"
        if module is head or (module in text and isinstance(module, nn.Embedding)):
            role = "table"
        elif module not in text:
            role = "tower"
        elif target.has_experts and (is_stacked or "experts" in path.split(".")):
            role = "experts"
        parts.append(Part(path, parameter.numel(), role))
    return parts


def _counted_parts(target: TargetSpec, config: TargetConfig) -> list[Part]:
    """Take each layer for plain attention and gated MLPs, which is within a few percent for the large models."""
    parts = [Part("embed_tokens", target.vocab_size * target.hidden_size * (1 if target.tied else 2), "table")]
    pruned = config.text.get("block_configs") if not target.has_experts else None
    for layer in range(target.depth):
        counts = _pruned_layer(target, pruned[layer]) if pruned else _usual_layer(target, config.text, layer)
        for name, count in counts.items():
            parts.append(Part(f"model.layers.{layer}.{name}", count, "experts" if name == "mlp.experts" else "matrix"))
    tower = {name.removeprefix("vt_"): value for name, value in (config.outer.get("vision_config") or {}).items()}
    depth = count_in(tower, "num_hidden_layers", "depth", "layers")
    return [*parts, Part("vision_tower", 12 * depth * count_in(tower, "hidden_size", "width") ** 2, "tower")]


def _usual_layer(target: TargetSpec, values: Values, layer: int) -> dict[str, int]:
    hidden = target.hidden_size
    heads = target.num_attention_heads + target.num_key_value_heads
    attention = 2 * hidden * (heads * (count_in(values, "v_head_dim") or target.head_dim) or 2 * hidden)
    if not target.has_experts or layer < count_in(values, "first_k_dense_replace"):
        width = count_in(values, "dense_intermediate_size") or target.intermediate_size or 4 * hidden
        return {"self_attn.q_proj": attention, "mlp.up_proj": 3 * hidden * width}
    width = count_in(values, "moe_intermediate_size", "expert_intermediate_size") or target.intermediate_size
    inputs = count_in(values, "moe_latent_size", "routed_expert_hidden_size") or hidden
    shared = count_in(values, "n_shared_experts", "num_shared_experts")
    return {
        "self_attn.q_proj": attention,
        "mlp.experts": 3 * inputs * width * count_in(values, *EXPERT_COUNTS),
        "mlp.shared_experts.up_proj": 3 * hidden * width * shared,
    }


def _pruned_layer(target: TargetSpec, block: Values) -> dict[str, int]:
    """Each layer of a Llama Nemotron has sizes of its own. Its MLP is two thirds as wide as `ffn_mult` says."""
    square = target.hidden_size**2
    group = count_in(block.get("attention") or {}, "n_heads_in_group")
    return {
        "self_attn.q_proj": 2 * square + 2 * square // group if group else 0,
        "mlp.up_proj": round(2 * square * ((block.get("ffn") or {}).get("ffn_mult") or 0)),
    }
