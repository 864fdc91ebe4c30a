"""DFlash2: a causal convolution inside each block, and a selector that re-ranks each slot's best tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.drafters.backbone import INITIAL_DEVIATION, Drafter, Slots
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.layers import Layer, Mix
from pipeline.drafters.rotary import Rotation
from pipeline.errors import require
from pipeline.options import option


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DrafterConfig):
    kind = "dflash2"
    architecture = "DFlash2DraftModel"

    conv_kernel_size: int = option(2, "How many neighbouring proposals the drafter's convolution mixes")
    conv_group_size: int = option(16, "How many channels share one coefficient of the drafter's convolution")
    selector_rank: int = option(256, "The rank of the selector, which re-ranks a position's likeliest tokens")
    selector_top_k: int = option(16, "How many of a position's likeliest tokens the selector re-ranks")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.own_options():
            require(getattr(self, name) > 0, f"drafter.{name} is {getattr(self, name)}. Set it above 0.")
        require(
            self.hidden_size % self.conv_group_size == 0,
            f"drafter.conv_group_size is {self.conv_group_size}. It must divide the hidden size {self.hidden_size}.",
        )
        require(
            self.selector_top_k <= self.vocab_size, "drafter.selector_top_k is larger than the vocabulary. Lower it."
        )


class BlockConvolution(nn.Module):
    """Wraps a sublayer. Blocks lie along an axis of their own, so no position can reach into another block."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        kernel = config.conv_kernel_size
        self._group = config.conv_group_size
        identity = F.pad(torch.ones(2, 1, config.hidden_size), (0, 0, 0, kernel - 1))
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(
            config.hidden_size, 2 * kernel * config.hidden_size // self._group, bias=False
        )

    def forward(self, y: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Convolve the blocks [A, R, H] before the sublayer, and after it."""
        base = self.base_kernel.unflatten(-1, (-1, self._group))  # [2, kernel, groups, group]
        dynamic = self.kernel_projection(y).unflatten(-1, (*base.shape[:-1], 1))

        def convolve(x: Tensor, side: int) -> Tensor:
            grouped = x.unflatten(-1, (-1, self._group))
            block_size = x.shape[1]
            taps = (
                (base[side, back] + dynamic[:, :, side, back]) * F.pad(grouped, (0, 0, 0, 0, back, 0))[:, :block_size]
                for back in range(base.shape[1])
            )
            return sum(taps, start=next(taps)).flatten(-2)

        return convolve(sublayer(convolve(y, 0)), 1)


class ConvolvedLayer(Layer):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.attention_conv = BlockConvolution(config)
        self.mlp_conv = BlockConvolution(config)

    def forward(self, x: Tensor, rotation: Rotation, mix: Mix) -> Tensor:
        x = x + self.attention_conv(self.input_layernorm(x), lambda y: self.self_attn(y, rotation, mix))
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)


class CandidateSelector(nn.Module):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        size = (config.vocab_size, config.selector_rank)
        self.predecessor_codebook = nn.Parameter(torch.randn(size) * INITIAL_DEVIATION)
        self.successor_codebook = nn.Parameter(torch.randn(size) * INITIAL_DEVIATION)
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Return what the logits of the candidates [..., k] gain, given states [..., H] and previous tokens."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) @ query[..., None])[..., 0]


class DFlash2(Drafter):
    config_type = DFlash2Config
    own_terms = ("selector",)

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config, lambda: ConvolvedLayer(config))
        self.candidates = config.selector_top_k
        self.candidate_selector = CandidateSelector(config)

    def initialise(self) -> None:
        super().initialise()
        for name, parameter in self.named_parameters():
            if name.endswith(("kernel_projection.weight", "hidden_projection.weight")):
                nn.init.zeros_(parameter)

    def own_losses(self, slots: Slots) -> dict[str, Tensor]:
        ids = slots.head.candidate_ids
        scores = slots.head.candidate_logits + self.candidate_selector(slots.hidden, slots.previous, ids)
        return {"selector": -(scores.log_softmax(-1) * (ids == slots.labels[..., None])).sum(-1)}

    def rerank(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        best, ids = logits.topk(self.candidates)
        scores = best.float() + self.candidate_selector(hidden, previous, ids)
        return torch.full_like(logits, -torch.inf, dtype=scores.dtype).scatter_(-1, ids, scores)
