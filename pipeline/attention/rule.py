"""The attention rule. Training and decoding both take their masks from `AttentionRule.span`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline.blocks import Ints, MicroBatch

# (query [A, R, heads, D], block key and value [A, R, kv heads, D], context key and value) -> [A, R, heads, D].
# In training the context is [T, kv heads, D].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionRule:
    causal: bool
    window: int | None = None

    def span(self, anchors: Ints, block_size: int) -> tuple[Ints, Ints]:
        """Return [A, R] twice: the first position each query sees, and one past the last.

        Positions before the anchor are context; the rest are in the query's own block.
        """
        query = anchors[:, None] + np.arange(block_size)
        first = np.zeros_like(query) if self.window is None else np.maximum(query - (self.window - 1), 0)
        stop = query + 1 if self.causal else np.repeat(anchors[:, None] + block_size, block_size, axis=1)
        return first, stop


@dataclass(frozen=True)
class VisibleKeys:
    """The rule applied to a micro-batch: two half-open ranges for each query, all [A, R]."""

    context_first: Ints  # indices into the micro-batch's tokens
    context_stop: Ints
    own_first: Ints  # indices into the block
    own_stop: Ints

    @classmethod
    def of(cls, rule: AttentionRule, batch: MicroBatch, block_size: int) -> "VisibleKeys":
        position = batch.positions[batch.anchors]
        first, stop = rule.span(position, block_size)
        anchor = batch.anchors[:, None]
        first = first - position[:, None]
        stop = stop - position[:, None]
        return cls(anchor + np.minimum(first, 0), np.repeat(anchor, block_size, axis=1), np.maximum(first, 0), stop)

    def flat(self, context_length: int) -> Ints:
        """Return [4, A * R]: the same ranges over one key axis, which holds the context and then every block."""
        blocks, block_size = self.own_first.shape
        block_start = context_length + block_size * np.arange(blocks)[:, None]
        ranges = (self.context_first, self.context_stop, block_start + self.own_first, block_start + self.own_stop)
        return np.stack(ranges).reshape(4, -1)


def mask_function(ranges: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """Turn `VisibleKeys.flat` into FlexAttention's (batch, head, query, key) -> visible."""
    context_first, context_stop, own_first, own_stop = (bound.clone() for bound in ranges)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= context_first[query]) & (key < context_stop[query])
        return in_context | ((key >= own_first[query]) & (key < own_stop[query]))

    return visible
