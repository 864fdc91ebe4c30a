"""What an engine shares out between its GPUs, each part of which must come out even."""

import math
from dataclasses import dataclass

from pipeline.target.cache_size import CacheSize
from pipeline.target.config import TargetConfig, count_in, section_in

FINEST_EXPERT_BLOCK = 32  # engines cut the blocks of quantised experts finer, down to this
HEADS = {
    "attention heads": ("num_attention_heads",),
    "key heads of linear attention": ("linear_num_key_heads",),
    "value heads of linear attention": ("linear_num_value_heads",),
    "Mamba heads": ("mamba_num_heads", "mamba_n_heads"),
}


@dataclass(frozen=True)
class SplitPart:
    name: str  # in the plural
    count: int
    block: int = 1  # that quantised weights share a scale in
    may_repeat: bool = False  # on several GPUs, where there are more of those
    of_experts: bool = False

    def splits(self, ways: int) -> bool:
        return ways == 1 or self.count % (ways * self.block) == 0 or (self.may_repeat and ways % self.count == 0)

    def __str__(self) -> str:
        return f"{self.count:,} {self.name}" + (f", quantised in blocks of {self.block}," if self.block > 1 else "")


def split_parts(config: TargetConfig, cache: CacheSize, has_experts: bool) -> tuple[SplitPart, ...]:
    values = config.text
    quantised = section_in(config.outer, "quantization_config") or section_in(values, "quantization_config")
    block = count_in(quantised, "weight_block_size") or 1
    parts = [SplitPart(name, count_in(values, *keys)) for name, keys in HEADS.items()]
    parts += [SplitPart("key and value heads", layer.heads, may_repeat=True) for layer in cache.attention]
    parts.append(
        SplitPart("heads of linear attention", count_in(section_in(values, "linear_attn_config"), "num_heads"))
    )
    if cache.recurrent_layers and (groups := count_in(values, "n_groups", "mamba_n_groups")) > 1:
        parts.append(SplitPart("Mamba groups", groups))
    dense = count_in(values, "dense_intermediate_size", "intermediate_size_mlp")
    if not has_experts or count_in(values, "first_k_dense_replace"):
        dense = dense or count_in(values, "intermediate_size")
    group = count_in(quantised, "group_size") if config.quantisation == "awq" else 0
    parts.append(SplitPart("channels in an MLP", dense, group or block))
    if has_experts:
        shared = count_in(values, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
        width = count_in(values, "moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
        parts.append(SplitPart("channels in a shared expert", shared, block))
        parts.append(SplitPart("channels in an expert", width, math.gcd(block, FINEST_EXPERT_BLOCK), of_experts=True))
    return tuple(part for part in parts if part.count)
