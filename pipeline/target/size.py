"""How large a target is, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.files import object_in
from pipeline.target.config import TargetConfig
from pipeline.target.contents import WEIGHT_INDEX
from pipeline.target.parameters import Values, first_count, target_parts
from pipeline.target.quantisation import PLAIN, Quantisation
from pipeline.target.spec import EXPERT_COUNTS, TargetSpec

CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
SCALE_BYTES = 0.07  # beside each weight of under 8 bits


@dataclass(frozen=True)
class TargetSize:
    parameters: float  # with any vision tower
    active: float  # those that a token passes through, without the embedding and the head
    weight_bytes: float  # as served on a GPU
    vision_bytes: float  # the tower's part of those
    cache_bytes: float  # for each token, in 16 bits
    state_bytes: float  # for each request, in layers that keep a state and no cache
    weights_known: bool  # from the files, and not from the count


def target_size(target: TargetSpec, config: TargetConfig, folder: Path) -> TargetSize:
    parts = target_parts(target, config)
    quantisation = Quantisation(config, folder)
    chosen = (first_count(config.text, *CHOSEN_COUNTS) or 1) / (first_count(config.text, *EXPERT_COUNTS) or 1)
    used = {"matrix": 1, "other": 1, "experts": chosen}
    counted = 0.0
    for part in parts:
        bits = quantisation.bits(part.name) if part.role in ("matrix", "experts") else PLAIN
        counted += part.count * (bits / 8 + (SCALE_BYTES if bits < 8 else 0))
    stored = _stored_bytes(folder) if config.quantisation else None
    cache_bytes, state_bytes = _cache_and_state_bytes(target, config.text)
    return TargetSize(
        parameters=sum(part.count for part in parts),
        active=sum(part.count * used.get(part.role, 0) for part in parts),
        weight_bytes=stored or counted,
        vision_bytes=2 * sum(part.count for part in parts if part.role == "tower"),
        cache_bytes=cache_bytes,
        state_bytes=state_bytes,
        weights_known=stored is not None,
    )


def _stored_bytes(folder: Path) -> float | None:
    index = folder / WEIGHT_INDEX
    match object_in(index.read_bytes()) if index.is_file() else {}:
        case {"metadata": {"total_size": int(size)}}:
            return size
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) or None


def _cache_and_state_bytes(target: TargetSpec, values: Values) -> tuple[int, int]:
    def get(*names: str) -> int:
        return first_count(values, *names)

    if values.get("block_configs") and not target.has_experts:
        groups = [first_count(block.get("attention") or {}, "n_heads_in_group") for block in values["block_configs"]]
        return sum(4 * target.hidden_size // group for group in groups if group), 0
    kinds = values.get("layers_block_type") or values.get("hybrid_override_pattern") or values.get("layer_types") or []
    recurrent = sum(kind in ("linear_attention", "mamba", "M") for kind in kinds)
    if full_layers := (values.get("linear_attn_config") or {}).get("full_attn_layers"):
        recurrent = target.depth - len(full_layers)
    if not target.num_attention_heads:
        recurrent = target.depth
    attending = target.depth - recurrent - sum(kind in ("moe", "mlp", "E", "-") for kind in kinds)
    width = 2 * target.num_key_value_heads * target.head_dim
    if target.has_latent_attention:
        width = get("kv_lora_rank") + get("qk_rope_head_dim")
    inner = get("linear_num_value_heads") * get("linear_value_head_dim")
    inner = inner or get("mamba_num_heads") * get("mamba_head_dim") or 2 * target.hidden_size
    state = inner * (get("linear_key_head_dim", "ssm_state_size", "state_size") or 128)
    return 2 * attending * width, 4 * recurrent * state
