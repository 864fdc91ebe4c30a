"""The size of a drafter, and of a micro-batch that passes through it, by counting."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from jobs.config.schema import TrainSettings
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.losses.fused import GPU_CHUNK_ROWS

_known_shapes: dict[str, list[torch.Size]] = {}


@dataclass(frozen=True)
class DrafterSize:
    config: DrafterConfig

    def _option(self, name: str) -> int:
        return getattr(self.config, name, None) or 0

    @cached_property
    def _queries(self) -> int:
        return self.config.num_attention_heads * self.config.head_dim

    @cached_property
    def _keys(self) -> int:
        return self.config.num_key_value_heads * self.config.head_dim

    @cached_property
    def _correction_width(self) -> int:
        if not self._option("enable_hidden_correction"):
            return 0
        return self._option("hidden_correction_intermediate_size") or self.config.hidden_size

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, _shapes(self.config)))

    @cached_property
    def _layers(self) -> int:
        """The parameters that each position of a block passes through: all but tables of tokens and the taps' own."""
        config = self.config
        tables = sum(math.prod(shape) for shape in _shapes(config) if config.vocab_size in shape)
        return self.parameters - tables - len(config.taps) * config.hidden_size**2

    def training_flops(self, tokens: float, blocks: float, vocabulary: float) -> float:
        """For one sample, forward and backward, with a head over `vocabulary` tokens."""
        config = self.config
        hidden = config.hidden_size
        layers = len(config.layer_types)
        positions = blocks * config.block_size
        slots = blocks * config.proposals
        context = tokens * (4 * len(config.taps) * hidden**2 + 12 * layers * hidden * self._keys)
        attention = 12 * layers * positions * self._queries * tokens / 2
        head = vocabulary * (2 * hidden * (2 * slots + min(slots, tokens)) + 6 * slots * self._option("markov_rank"))
        return 6 * positions * self._layers + context + attention + head

    def micro_batch_bytes(self, train: TrainSettings, longest_sample: int, itemsize: int = 2) -> float:
        """Return the peak of the fullest micro-batch, with its hidden states."""
        config = self.config
        hidden = config.hidden_size
        layers = len(config.layer_types)
        tokens = max(train.row_tokens, longest_sample)
        blocks = max(train.row_blocks, train.anchors)
        positions = blocks * config.block_size
        # What a layer keeps for the backward pass. Compiled, it works some of that out again.
        mlp = (3 if train.compile else 4) * config.intermediate_size
        layer = positions * (4 * hidden + 3 * self._queries + 3 * self._keys + mlp) + tokens * 2 * self._keys
        if self._option("conv_group_size"):
            layer += positions * hidden * (6 if train.compile else 18)
        contexts = layers if config.kind == "dfly" else 1
        context = tokens * ((len(config.taps) + 1 + 2 * contexts) * hidden + layers * 2 * self._keys)
        head = GPU_CHUNK_ROWS * config.vocab_size + 2 * config.vocab_size * self._option("markov_rank")
        head += positions * (5 * hidden + 4 * self._correction_width)
        if train.activation_checkpointing:
            return itemsize * (context + layers * positions * hidden + max(head, 1.5 * layer))
        return itemsize * (context + layers * layer + head)

    def trainer_bytes(self, train: TrainSettings, longest_sample: int, trainers: int, itemsize: int = 2) -> float:
        config = self.config
        # Weights and fp32 gradients on each rank. ZeRO shares out the fp32 weights and Adam's two moments.
        training = self.parameters * (itemsize + 4 + 12 / trainers)
        vocabulary = 2 * config.vocab_size * config.hidden_size * itemsize
        return training + vocabulary + self.micro_batch_bytes(train, longest_sample, itemsize)


def _shapes(config: DrafterConfig) -> list[torch.Size]:
    """Build the drafter on the meta device, once: a plan tries it in hundreds of layouts."""
    if repr(config) not in _known_shapes:
        with torch.device("meta"):
            _known_shapes[repr(config)] = [one.shape for one in drafter_types()[type(config)](config).parameters()]
    return _known_shapes[repr(config)]
