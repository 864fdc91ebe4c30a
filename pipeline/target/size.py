"""How large a target is, counted from the plain fields of its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.files import object_in
from pipeline.target.config import TargetConfig
from pipeline.target.contents import WEIGHT_INDEX
from pipeline.target.spec import EXPERT_COUNTS, TargetSpec

QUANTISATION_FILE = "hf_quant_config.json"
CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
SHARED_WIDTHS = (
    *("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
BYTES_BY_BITS = {4: 0.57, 8: 1.0, 16: 2.0}  # with the scales of 4-bit groups
Values = dict[str, Any]


@dataclass(frozen=True)
class TargetSize:
    parameters: float
    active: float  # those that a token passes through, without the embedding and the head
    weight_bytes: float  # as served on a GPU
    cache_bytes: float  # for each token, in 16 bits
    state_bytes: float  # for each request, in layers that keep a state and no cache
    weights_known: bool  # from the files, and not from the count


def target_size(target: TargetSpec, config: TargetConfig, folder: Path) -> TargetSize:
    values = config.text
    parts = _Parts(target, values)
    counts = _layer_counts(target, values)
    mixing = counts["attention"] * parts.attention() + counts["mamba"] * parts.recurrent()
    dense = mixing + counts["mlp"] * parts.mlp() + counts["moe"] * parts.shared_experts()
    cache_width = counts["attention"] * parts.cache_width()
    if values.get("block_configs") and not target.has_experts:
        dense, cache_width = _pruned_layers(target, values["block_configs"])
    experts = counts["moe"] * parts.expert() * _first(values, *EXPERT_COUNTS)
    chosen = counts["moe"] * parts.expert() * (_first(values, *CHOSEN_COUNTS) or 1)
    tables = target.vocab_size * target.hidden_size * (1 if target.tied else 2)

    bits = _weight_bits(config, folder)
    expert_bits = 4 if values.get("expert_dtype") == "fp4" else bits
    dense_bits = 16 if experts and bits == 4 else bits  # such checkpoints usually quantise only their experts
    counted = 2 * tables + dense * BYTES_BY_BITS[dense_bits] + experts * BYTES_BY_BITS[expert_bits]
    stored = _stored_bytes(folder) if config.quantisation else None
    return TargetSize(
        parameters=tables + dense + experts,
        active=dense + chosen,
        weight_bytes=stored or counted,
        cache_bytes=2 * cache_width,
        state_bytes=4 * counts["mamba"] * parts.state_size(),
        weights_known=stored is not None,
    )


def _first(values: Values, *names: str) -> int:
    return next((values[name] for name in names if type(values.get(name)) is int and values[name] > 0), 0)


def _layer_counts(target: TargetSpec, values: Values) -> dict[str, int]:
    """Count the layers' parts by kind. `mamba` stands for any part that keeps a state."""
    single = values.get("layers_block_type") or [
        PATTERN.get(one) for one in values.get("hybrid_override_pattern") or ""
    ]
    if {"moe", "mlp"} & set(single):  # each layer is one part
        names = {"linear_attention": "mamba", "full_attention": "attention"}
        kinds = [names.get(kind, kind) for kind in single]
        return {kind: kinds.count(kind) for kind in PATTERN.values()}
    types = values.get("layer_types") or single
    recurrent = (
        sum(kind in ("linear_attention", "mamba") for kind in types) if target.num_attention_heads else target.depth
    )
    full_layers = (values.get("linear_attn_config") or {}).get("full_attn_layers")
    if full_layers:
        recurrent = target.depth - len(full_layers)
    sparse = 0
    if target.has_experts:
        sparse = target.depth // (_first(values, "interleave_moe_layer_step") or 1)
        sparse -= _first(values, "first_k_dense_replace")
    return {"attention": target.depth - recurrent, "mamba": recurrent, "moe": sparse, "mlp": target.depth - sparse}


def _pruned_layers(target: TargetSpec, blocks: list[Values]) -> tuple[int, int]:
    """Return the parameters and the cache's width of a Llama Nemotron, whose layers each have sizes of their own."""
    hidden = target.hidden_size
    parameters = 0
    cache_width = 0
    for block in blocks:
        heads_in_group = _first(block.get("attention") or {}, "n_heads_in_group")
        if heads_in_group:
            own_width = 2 * hidden // heads_in_group
            cache_width += own_width
            parameters += hidden * (2 * hidden + own_width)
        # Three matrices, each two thirds as wide as `ffn_mult` says.
        parameters += round(2 * ((block.get("ffn") or {}).get("ffn_mult") or 0) * hidden**2)
    return parameters, cache_width


class _Parts:
    """The parameters of one part of a layer."""

    def __init__(self, target: TargetSpec, values: Values) -> None:
        self._target = target
        self._values = values
        self._hidden = target.hidden_size
        self._matrices = 2 if values.get("mlp_hidden_act") == "relu2" else 3

    def _get(self, *names: str) -> int:
        return _first(self._values, *names)

    def attention(self) -> int:
        target = self._target
        heads = target.num_attention_heads
        queries = heads * target.head_dim
        outputs = queries
        keys = self._hidden * self.cache_width()
        if target.has_latent_attention:
            queries = heads * (self._get("qk_nope_head_dim") + self._get("qk_rope_head_dim"))
            outputs = heads * self._get("v_head_dim")
            keys += self._get("kv_lora_rank") * (heads * self._get("qk_nope_head_dim") + outputs)
        return (
            keys
            + self._projection(queries, self._get("q_lora_rank"))
            + self._projection(outputs, self._get("o_lora_rank"))
        )

    def _projection(self, width: int, rank: int) -> int:
        return rank * (self._hidden + width) if rank else self._hidden * width

    def cache_width(self) -> int:
        if self._target.has_latent_attention:
            return self._get("kv_lora_rank") + self._get("qk_rope_head_dim")
        return 2 * self._target.num_key_value_heads * self._target.head_dim

    def recurrent(self) -> int:
        keys = self._get("linear_num_key_heads") * self._get("linear_key_head_dim")
        return self._hidden * (3 * self._inner_width() + 2 * keys)

    def state_size(self) -> int:
        return self._inner_width() * (self._get("linear_key_head_dim", "ssm_state_size", "state_size") or 128)

    def _inner_width(self) -> int:
        linear = self._get("linear_num_value_heads") * self._get("linear_value_head_dim")
        return linear or self._get("mamba_num_heads") * self._get("mamba_head_dim") or 2 * self._hidden

    def mlp(self) -> int:
        width = self._get("dense_intermediate_size", "intermediate_size_mlp") or self._target.intermediate_size
        return self._matrices * self._hidden * (width or 4 * self._hidden)

    def expert(self) -> int:
        inputs = self._get("moe_latent_size", "routed_expert_hidden_size") or self._hidden
        return self._matrices * inputs * self._expert_width()

    def shared_experts(self) -> int:
        width = self._get(*SHARED_WIDTHS) or self._get("n_shared_experts", "num_shared_experts") * self._expert_width()
        return self._matrices * self._hidden * width

    def _expert_width(self) -> int:
        return self._get("moe_intermediate_size", "expert_intermediate_size") or self._target.intermediate_size


def _json_in(file: Path) -> Values:
    return object_in(file.read_bytes()) if file.is_file() else {}


def _weight_bits(config: TargetConfig, folder: Path) -> int:
    if config.quantisation is None:
        return 16
    section = config.outer.get("quantization_config") or config.text.get("quantization_config")
    section = section or _json_in(folder / QUANTISATION_FILE).get("quantization") or {}
    groups = (section.get("config_groups") or {}).values()
    bits = [(group.get("weights") or {}).get("num_bits") for group in groups] + [section.get("bits")]
    names = f"{section.get('quant_method')} {section.get('quant_algo')}".lower()
    is_four_bits = 4 in bits or section.get("load_in_4bit") or any(word in names for word in ("fp4", "w4", "awq"))
    return 4 if is_four_bits and 8 not in bits else 8


def _stored_bytes(folder: Path) -> float | None:
    match _json_in(folder / WEIGHT_INDEX):
        case {"metadata": {"total_size": int(size)}}:
            return size
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) or None
