"""A start from which a drafter learns more in a short run. docs/results.md has what it gains.

A target copies from its context mostly in layers that lie three to four fifths of the way up. So the drafter taps
the inputs of two such layers, and its own layers begin with their attention. It then starts with the keys and values
that the target uses to copy, and has only to learn its queries. The learning rates are set so as not to wipe that out.
"""

import torch
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.layers import Attention

HEIGHTS = (0.6, 0.8, 1.0)  # of the target's layers that the drafter's first, second and later layers start as
# Targets differ tenfold in the size of their weights. Brought to these deviations, all suit the same rates.
DEVIATIONS = {"q_proj": 0.07, "k_proj": 0.07, "v_proj": 0.08, "o_proj": 0.2}
# Multiples of the learning rate, by the end of a parameter's name. `fc` reads states far larger than normed ones.
RATE_FACTORS = {
    "fc.weight": 0.04,
    "norm.weight": 7.0,
    "fusion_weights": 20.0,
    **dict.fromkeys(("markov_w1.weight", "markov_w2.weight"), 7.0),
    **{f"self_attn.{name}.weight": 3.0 for name in DEVIATIONS},
}


def quick_taps(depth: int) -> tuple[int, ...]:
    """A layer's input is the output of the one below it. The last layer cannot be tapped."""
    return tuple(sorted({max(0, min(round(height * depth) - 1, depth - 2)) for height in HEIGHTS}))


def source_taps(config: DrafterConfig) -> list[int]:
    """For each of the drafter's layers, return the tap below the target's layer that it starts as."""
    heights = [HEIGHTS[min(layer, len(HEIGHTS) - 1)] for layer in range(len(config.layer_types))]
    return [min(config.taps, key=lambda tap: abs(tap + 1 - height * config.target_depth)) for height in heights]


def rate_factor(name: str) -> float:
    return next((factor for ending, factor in RATE_FACTORS.items() if name.endswith(ending)), 1.0)


@torch.no_grad()
def start_quickly(drafter: Drafter, sources: list[dict[str, Tensor]]) -> None:
    """`sources` has the target's weights for each layer. Any that is missing, or of another shape, stays random."""
    drafter.read_only(source_taps(drafter.config))
    attentions = [module for module in drafter.modules() if isinstance(module, Attention)]
    for attention, theirs in zip(attentions, sources, strict=True):
        gain = theirs.get("input_layernorm.weight", 1.0)  # the context does not pass through a layer's own norm
        for name, deviation in DEVIATIONS.items():
            weight = attention.get_parameter(f"{name}.weight")
            source = theirs.get(f"self_attn.{name}.weight")
            if source is not None and source.shape == weight.shape:
                weight.copy_(source.float() * (1.0 if name == "o_proj" else gain))
            weight.mul_(deviation / weight.std())
