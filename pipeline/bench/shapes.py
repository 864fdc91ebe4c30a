"""The problem sizes, and random inputs of those sizes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.blocks import MicroBatch
from pipeline.drafters.config import FULL
from pipeline.drafters.dflash import DFlashConfig
from pipeline.drafters.registry import build_drafter
from pipeline.target.vocabulary import Vocabulary

TAPS = 5
PROPOSALS = 7


@dataclass(frozen=True)
class Shape:
    tokens: int
    anchors: int
    layers: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


SHAPES = {
    "tiny": Shape(48, 12, 1, 301, 32, 48, 2, 1, 16),
    "cpu": Shape(512, 256, 2, 49_152, 576, 1536, 9, 3, 64),  # SmolLM2-135M
    "gpu": Shape(4096, 512, 5, 151_936, 4096, 12_288, 32, 8, 128),  # Qwen3-8B
}


class Problem:
    """One sample, all of it supervised, and a DFlash drafter with a block size of 8."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape = shape
        self.device = device
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.config = DFlashConfig(
            **{name: size for name, size in vars(shape).items() if name not in ("tokens", "anchors", "layers")},
            rms_norm_eps=1e-6,
            max_position_embeddings=shape.tokens + PROPOSALS,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            target_depth=TAPS + 1,
            taps=tuple(range(TAPS)),
            mask_token_id=0,
            proposals=PROPOSALS,
            layer_types=(FULL,) * shape.layers,
        )
        random = np.random.default_rng(0)
        anchors = np.sort(random.permutation(shape.tokens - 1)[: shape.anchors])
        ids = random.integers(0, shape.vocab_size, shape.tokens)
        self.batch = MicroBatch.of_sample(ids, np.ones(shape.tokens, bool), anchors, PROPOSALS)
        with device:
            self.drafter = build_drafter(self.config).to(self.dtype)
        head = self.random(shape.vocab_size, shape.hidden_size).mul_(2 * shape.hidden_size**-0.5)
        self.vocabulary = Vocabulary(head, head)
        self.features = self.random(shape.tokens, TAPS, shape.hidden_size)
        self.final_hidden = self.random(shape.tokens, shape.hidden_size)

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, device=self.device, dtype=self.dtype)
