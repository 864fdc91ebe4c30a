"""Half-split rotary position embeddings, with the scalings that a drafter can inherit."""

import math
from typing import Any

import torch
from torch import Tensor

from pipeline.blocks import upload
from pipeline.drafters.config import DrafterConfig

Rotation = tuple[Tensor, Tensor]  # cos and sin, [..., 1, D]


class Rotary:
    """Not a module: casting the drafter to bf16 would round its frequencies, and move every far position."""

    def __init__(self, config: DrafterConfig) -> None:
        rope = config.rope_parameters
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
        plain = 1.0 / rope["rope_theta"] ** exponents
        if rope["rope_type"] == "default":
            self._frequencies = plain
        else:
            self._frequencies = torch.lerp(plain, plain / rope["factor"], _slowed_share(plain, rope))
        self._amplitude = _yarn_amplitude(rope) if rope["rope_type"] == "yarn" else 1.0

    def __call__(self, positions: Tensor, like: Tensor) -> Rotation:
        if self._frequencies.device != like.device:
            self._frequencies = upload(self._frequencies.cpu(), like.device)
        angles = positions[..., None, None].float() * self._frequencies
        angles = torch.cat([angles, angles], -1)
        cos = angles.cos() * self._amplitude
        sin = angles.sin() * self._amplitude
        return cos.to(like.dtype), sin.to(like.dtype)


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = heads.chunk(2, -1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], -1), sin)


def _slowed_share(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """Return how far each frequency goes, from 0 to 1, towards being divided by the scaling factor."""
    if rope["rope_type"] == "linear":
        return torch.ones_like(frequencies)
    # Pairs that turn many times within the original context are left alone, and the slow ones are stretched.
    radians_to_turns = rope["original_max_position_embeddings"] / (2 * math.pi)
    if rope["rope_type"] == "llama3":
        turns = frequencies * radians_to_turns
        return ((rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)

    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(radians_to_turns / turns, rope["rope_theta"])

    first = pair_with(rope.get("beta_fast") or 32)
    last = pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    width = min(last, 2 * pairs - 1) - first
    return ((torch.arange(pairs, device="cpu") - first) / (width or 1e-3)).clamp(0, 1)


def _yarn_amplitude(rope: dict[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
