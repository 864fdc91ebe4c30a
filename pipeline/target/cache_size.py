"""What a target keeps for each request: keys and values for each token, and the states of its recurrent layers."""

from collections import Counter
from dataclasses import dataclass

from pipeline.target.config import Values, count_in, section_in

LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
RECURRENT = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")
WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "recurrent", "moe", "mlp")
STATE_SIZES = ("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size")
CONVOLUTION_BYTES = 18  # for each channel of a state: the last three queries, keys and values, in 16 bits


@dataclass(frozen=True)
class Attention:
    """What one layer keeps of each token."""

    heads: int  # 1 for latent attention
    width: int  # the numbers in a head's key and value
    window: int | None = None

    def numbers(self, ways: int) -> int:
        """On each GPU. Where heads are fewer than GPUs, each holds a copy of one."""
        return max(1, self.heads // ways) * self.width


@dataclass(frozen=True)
class CacheSize:
    attention: dict[Attention, int]  # how many layers there are of each kind
    recurrent_layers: int
    state_bytes: int  # of one request, over all of those layers

    def numbers(self, ways: int = 1) -> int:
        """For each token, on each GPU."""
        return sum(count * layer.numbers(ways) for layer, count in self.attention.items())

    def sliding_numbers(self, ways: int) -> int:
        """The part of those that layers with a window keep."""
        return sum(count * layer.numbers(ways) for layer, count in self.attention.items() if layer.window)

    @property
    def window(self) -> int:
        return max((layer.window or 0 for layer in self.attention), default=0)


def cache_size(values: Values, depth: int) -> CacheSize:
    """`values` are the text model's config."""
    kinds = _layer_kinds(values, depth)
    layers = [_attention(own, kind) for own, kind in zip(_by_layer(values, depth), kinds, strict=False)]
    recurrent = sum(kind in RECURRENT for kind in kinds)
    return CacheSize(dict(Counter(filter(None, layers))), recurrent, recurrent * _state_bytes(values))


def _layer_kinds(values: Values, depth: int) -> list[str]:
    """A `hybrid` layer has both attention and a state. Any layer may, if the config does not say which do."""
    if listed := values.get("layers_block_type") or values.get("layer_types"):
        return list(map(str, listed))[:depth]
    if letters := values.get("hybrid_override_pattern"):
        return [LETTERS.get(letter, "hybrid") for letter in letters]
    if slides := values.get("hybrid_layer_pattern"):
        return ["sliding_attention" if one else "attention" for one in slides]
    if full := section_in(values, "linear_attn_config").get("full_attn_layers") or values.get("attn_layer_indices"):
        return ["attention"] * len(full) + ["mamba"] * (depth - len(full))
    if period := count_in(values, "attn_layer_period", "full_attention_interval"):
        return ["mamba" if layer % period else "attention" for layer in range(depth)]
    return ["hybrid" if count_in(values, *STATE_SIZES) else "attention"] * depth


def _by_layer(values: Values, depth: int) -> list[Values]:
    """Return the config as each layer sees it."""
    changes = {int(layer): own for layer, own in section_in(values, "per_layer_config").items()}
    for layer, block in enumerate(values.get("block_configs") or ()):
        if "attention" in block:  # pruned, or with fewer keys
            group = count_in(section_in(block, "attention"), "n_heads_in_group")
            kept = {"num_key_value_heads": count_in(values, "num_attention_heads") // max(1, group)}
            changes[layer] = kept if group else {"num_attention_heads": 0}
    return [{**values, **changes.get(layer, {})} for layer in range(depth)]


def _attention(values: Values, kind: str) -> Attention | None:
    queries = count_in(values, "num_attention_heads")
    if kind in WITHOUT_KEYS or not queries:
        return None
    index = count_in({**values, **section_in(values, "sparse_attention_config")}, "index_head_dim", "sparse_index_dim")
    if latent := count_in(values, "kv_lora_rank"):
        return Attention(1, latent + count_in(values, "qk_rope_head_dim") + index)
    window = None
    own = ("num_global_key_value_heads", "global_head_dim", "global_head_dim")
    if kind in ("sliding_attention", "chunked_attention"):
        window = count_in(values, "sliding_window", "attention_chunk_size") or None
        own = ("swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim")
    heads = count_in(values, own[0], "num_key_value_heads", "num_attention_groups") or queries
    key = count_in(values, own[1], "head_dim", "attention_head_dim") or count_in(values, "hidden_size") // queries
    return Attention(heads, key + (count_in(values, own[2], "v_head_dim") or key) + index, window)


def _state_bytes(values: Values) -> int:
    """Of one layer. Engines keep a state in fp32."""
    delta = section_in(values, "linear_attn_config")
    channels = (
        count_in(values, "linear_num_value_heads") * count_in(values, "linear_value_head_dim")
        or count_in(values, "mamba_num_heads", "mamba_n_heads") * count_in(values, "mamba_head_dim", "mamba_d_head")
        or count_in(delta, "num_heads") * count_in(delta, "head_dim")
        or 2 * count_in(values, "hidden_size")
    )
    size = count_in(values, *STATE_SIZES) or count_in(delta, "head_dim")
    return channels * (4 * (size or (0 if "conv_L_cache" in values else 128)) + CONVOLUTION_BYTES)
