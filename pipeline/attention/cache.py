"""Keys and values for decoding a batch of sequences of different lengths, for the target and the drafter alike.

A key is stored at its position, so rejecting a proposal costs nothing: the next round writes over it.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.attention.rule import AttentionRule
from pipeline.blocks import Ints, upload

GROWTH = 1.25
MASKED_QUERIES = 512  # of a long prompt, under one mask
MOST_PADDING = 256  # keys that the average lane reads in vain on a CPU. Beyond that, a call for each lane is cheaper


def without_cudnn() -> Any:
    """Keep SDPA from cuDNN, which an H100 may prefer, and which plans anew for every length. Also a decorator."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class KVCache:
    """It grows with what is written, from `length` positions on, and up to `lanes` lanes."""

    def __init__(self, lanes: int, length: int) -> None:
        self._lanes = lanes
        self._length = length
        self._layers: dict[int, Tensor] = {}

    def layer(self, index: int, like: Tensor, lanes: int, length: int) -> Tensor:
        """Return at least [2, lanes, kv heads, length, D], like a key [..., kv heads, D]. Later lanes may be lost."""
        heads, size = like.shape[-2:]
        stored = self._layers.get(index, like.new_empty(2, 0, heads, 0, size))
        had = stored.shape[3]
        if lanes > stored.shape[1] or length > had:
            room = had if length <= had else max(self._length, math.ceil(GROWTH * length))
            grown = like.new_zeros(2, min(self._lanes, math.ceil(GROWTH * lanes)), heads, room, size)
            kept = min(lanes, stored.shape[1])
            grown[:, :kept, :, :had] = stored[:, :kept]
            stored = self._layers[index] = grown
        return stored

    def move(self, source: int, destination: int) -> None:
        for stored in self._layers.values():
            stored[:, destination] = stored[:, source]


class CacheStep:
    """One forward pass: R new positions in each of B neighbouring lanes, the first at `starts` [B].

    No lane after these is in use.
    """

    def __init__(self, cache: KVCache, first_lane: int, starts: Ints, new_positions: int, device: torch.device) -> None:
        self._cache = cache
        self._starts = starts
        self._new_positions = new_positions
        self._device = device
        self._lanes = slice(first_lane, first_lane + len(starts))
        self._lane_index = torch.arange(len(starts), device=device)[:, None]
        self._masks: dict[tuple[AttentionRule, int], Tensor] = {}
        self._stop = int(starts.max()) + new_positions
        self._together = [(slice(None), self._stop)]  # the lanes of each call, and the keys that it reads
        if device.type == "cpu" and starts.max() - starts.mean() > MOST_PADDING:
            self._together = [(slice(lane, lane + 1), start + new_positions) for lane, start in enumerate(starts)]
        self.positions = upload(starts[:, None] + np.arange(new_positions), device)

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store [B, R, kv heads, D] and return all that the lanes hold, as [B, kv heads, length, D]."""
        stored = self._cache.layer(layer, key, self._lanes.stop, self._stop)
        keys, values = stored[:, self._lanes, :, : self._stop]
        keys[self._lane_index, :, self.positions] = key
        values[self._lane_index, :, self.positions] = value
        return keys, values

    @without_cudnn()
    def attend(
        self,
        layer: int,
        rule: AttentionRule,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Write the new keys, then attend with `query` [B, R, heads, D]. `cap` soft-caps the scores."""
        keys, values = self.write(layer, key, value)
        if self._stop == self._new_positions and rule == AttentionRule(causal=True, window=None) and cap is None:
            # Prompts need no mask, which would grow with the square of their length.
            queries = query.transpose(1, 2)
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
            return mixed.transpose(1, 2)
        group = query.shape[2] // keys.shape[1]
        if self._new_positions <= MASKED_QUERIES:
            if (rule, group) not in self._masks:
                spans = rule.span(self._starts, self._new_positions)
                self._masks[rule, group] = self._mask(*spans, slice(0, self._stop), group)
            mask = self._masks[rule, group]
            parts = [
                _masked(query[own], keys[own, :, :stop], values[own, :, :stop], mask[own, ..., :stop], scale, cap)
                for own, stop in self._together
            ]
            return torch.cat(parts)
        firsts, stops = rule.span(self._starts, self._new_positions)
        parts = []
        for start in range(0, self._new_positions, MASKED_QUERIES):
            own = slice(start, start + MASKED_QUERIES)
            seen = slice(firsts[:, own].min(), stops[:, own].max())
            mask = self._mask(firsts[:, own], stops[:, own], seen, group)
            parts.append(_masked(query[:, own], keys[:, :, seen], values[:, :, seen], mask, scale, cap))
        return torch.cat(parts, 1)

    def _mask(self, firsts: Ints, stops: Ints, seen: slice, group: int) -> Tensor:
        first, stop = (upload(bound, self._device)[..., None] for bound in (firsts, stops))
        keys = torch.arange(seen.start, seen.stop, device=self._device)
        return ((keys >= first) & (keys < stop)).repeat(1, group, 1)[:, None]


def _masked(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None, cap: float | None
) -> Tensor:
    # Heads that share a key become extra query rows, so the cache is read once and never repeated.
    grouped = query.transpose(1, 2).unflatten(1, (keys.shape[1], -1))
    rows = grouped.flatten(2, 3)
    if cap is None:
        is_slow = rows.is_cpu and rows.dtype == torch.bfloat16 and rows.shape[2] == 1  # it takes twice the time of two
        asked = rows.repeat(1, 1, 2, 1) if is_slow else rows
        mixed = F.scaled_dot_product_attention(asked, keys, values, mask, scale=scale)
        mixed = mixed[:, :, : rows.shape[2]]
    else:
        scores = rows @ keys.mT * (scale or query.shape[-1] ** -0.5)
        scores = (torch.tanh(scores / cap) * cap).masked_fill(~mask, -torch.inf)
        mixed = scores.float().softmax(-1).to(values.dtype) @ values
    return mixed.reshape(grouped.shape).flatten(1, 2).transpose(1, 2)
