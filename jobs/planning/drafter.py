"""The size of a drafter, and of a micro-batch that passes through it, by counting."""

import math
from dataclasses import dataclass
from functools import cached_property

from jobs.config.schema import TrainSettings
from pipeline.attention.flex import padded_lengths
from pipeline.attention.sdpa import GROUP_BLOCKS, MOST_KEPT_KEYS
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.shapes import parameter_count, weight_shapes
from pipeline.losses.fused import CHOSEN_SLOTS, CPU_CHUNK_ROWS, GPU_CHUNK_ROWS
from pipeline.losses.passes import TILE_ELEMENTS

MARGIN = 1.03  # for masks, indices and the like
MASK_COPIES = 1.25  # on a CPU, as numbers and as booleans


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
        return parameter_count(self.config)

    @cached_property
    def _layers(self) -> int:
        """The parameters that each position of a block passes through: all but tables of tokens and the taps' own."""
        config = self.config
        tables = sum(math.prod(shape) for shape in weight_shapes(config) if config.vocab_size in shape)
        return self.parameters - tables - len(config.taps) * config.hidden_size**2

    def training_flops(self, tokens: float, answer: float, blocks: float, vocabulary: float) -> float:
        """For one sample's kept tokens, which end in its answer: forward and backward, with a head of this size."""
        config = self.config
        hidden = config.hidden_size
        layers = len(config.layer_types)
        positions = blocks * config.block_size
        slots = blocks * config.proposals
        context = tokens * (4 * len(config.taps) * hidden**2 + 12 * layers * hidden * self._keys)
        before = max(tokens - answer / 2, tokens / 2)
        attention = 12 * positions * self._queries * sum(min(before, rule.window or before) for rule in config.rules)
        head = vocabulary * (2 * hidden * (2 * slots + min(slots, tokens)) + 6 * slots * self._option("markov_rank"))
        return 6 * positions * self._layers + context + attention + head

    def trainer_bytes(
        self, train: TrainSettings, longest_sample: int, trainers: int, itemsize: int = 2, on_cpu: bool = False
    ) -> float:
        config = self.config
        # Weights and fp32 gradients on each rank. ZeRO shares out the fp32 weights and Adam's two moments.
        training = self.parameters * (itemsize + 4 + 12 / trainers)
        tables = 2 if train.head_coverage is None else 2.5  # the frequent tokens' rows are copied
        vocabulary = tables * config.vocab_size * config.hidden_size * itemsize
        return training + vocabulary + self.micro_batch_bytes(train, longest_sample, itemsize, on_cpu)

    def micro_batch_bytes(
        self, train: TrainSettings, longest_sample: int, itemsize: int = 2, on_cpu: bool = False
    ) -> float:
        """Bound the peak of any micro-batch, with its hidden states: one packed to the caps, or one sample alone."""
        anchors = min(train.anchors, longest_sample)
        tokens = min(train.row_tokens, train.batch_size * longest_sample)
        packed = (tokens, min(train.row_blocks, train.batch_size * anchors, tokens))
        peak = max(self._peak(train, *sizes, on_cpu) for sizes in (packed, (longest_sample, anchors)))
        return MARGIN * (4 if on_cpu else itemsize) * peak  # a CPU's norms, attention and head work in fp32

    def _peak(self, train: TrainSettings, tokens: int, blocks: int, on_cpu: bool) -> float:
        """Count the numbers that are alive at each moment that may be the fullest. tests/gpu_dry traces them."""
        config = self.config
        hidden, width, layers = config.hidden_size, config.intermediate_size, len(config.layer_types)
        positions = blocks * config.block_size
        attention, key_gradients = self._attention(tokens, blocks, train, on_cpu)

        # What is kept for the backward pass. Compiled, a layer works some of that out again.
        contexts = layers if config.kind == "dfly" else 1
        normed = 3 if on_cpu else 2  # a norm's input and output, and on a CPU what lies between
        context = tokens * ((len(config.taps) + 1 + normed * contexts) * hidden + 3 * config.head_dim)
        context += tokens * layers * (normed - 1) * self._keys
        context_keys = 2 * layers * tokens * self._keys  # until the last layer has run for the last time
        states: float = 2 * normed * hidden + (normed - 1) * (self._queries + self._keys) + config.head_dim
        if group := self._option("conv_group_size"):
            states += hidden * self._option("conv_kernel_size") * ((5.5 if train.compile else 9) + 4 / group)
        activations = (3 if train.compile else 4) * positions * width
        layer = attention + positions * states + activations

        # What comes and goes.
        rows = (CPU_CHUNK_ROWS if on_cpu else GPU_CHUNK_ROWS) + 2 * config.proposals
        head = rows * (config.vocab_size + 3 * hidden) + 3 * config.vocab_size * self._option("markov_rank")
        head += positions * ((6 if self._correction_width else 3) * hidden + 4 * self._correction_width)
        head += CHOSEN_SLOTS * self._option("selector_top_k") * hidden + on_cpu * 4 * TILE_ELEMENTS
        mlp = max(2 * positions * width, (hidden + positions) * width) + 3 * positions * hidden
        if train.compile:  # its norms' backward passes are in fp32, and a graph's gradients leave together
            mlp = max(width * (2 * hidden + 5 * positions) + positions * hidden, hidden * (3 * width + 9 * positions))
        mask = min(blocks, GROUP_BLOCKS) * config.block_size * tokens * MASK_COPIES
        backward = max(mlp, (key_gradients + mask if on_cpu else attention) - activations)
        through_context = tokens * hidden * max(3, contexts + 1) + layers * key_gradients
        through_context = max(through_context, train.compile * 8 * tokens * hidden)
        through_context += hidden * (len(config.taps) * hidden + 4 * layers * self._keys)

        if train.activation_checkpointing:
            waiting = (layers - 1) * max(0, key_gradients - 2 * tokens * self._keys)
            inputs = layers * positions * hidden
            blocks_peak = context_keys + max(inputs + head, max(inputs, waiting) + layer + backward)
        else:
            forward = context_keys + positions * (3 * hidden + (4 * width if train.compile else 0))
            blocks_peak = layers * layer + max(forward, head, backward)
        return context + max(blocks_peak + positions * hidden, through_context)

    def _attention(self, tokens: int, blocks: int, train: TrainSettings, on_cpu: bool) -> tuple[int, int]:
        """Return what a layer's attention keeps, and the size of the gradients of its keys and values."""
        size = self.config.block_size
        if on_cpu:  # each group of a sample's blocks keeps a mask and a copy of the keys, unless those are many
            anchors = min(train.anchors, blocks)
            width = 2 * (self._keys + self.config.num_key_value_heads)
            copied = min(tokens, max(train.row_tokens, MOST_KEPT_KEYS))
            kept = copied * (math.ceil(anchors / GROUP_BLOCKS) * width + anchors * size)
            kept += tokens * width if tokens > MOST_KEPT_KEYS else 0
            return kept + blocks * size * (5 * self._queries + 2 * self._keys), 3 * tokens * width
        queries, context = padded_lengths(blocks * size, tokens)
        keys = 2 * (context + queries) * self._keys
        return 2 * queries * self._queries + keys, keys
