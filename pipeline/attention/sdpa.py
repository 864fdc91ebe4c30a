"""Training attention for CPUs, where FlexAttention has no backward pass.

No score is computed between different blocks or different samples. Each block first attends to itself. The result
then enters SDPA over the context as one extra key, whose score is the block's log-sum-exp: an added channel carries
that score in, and carries the key's softmax weight out.
"""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pipeline.attention.dense import heads_first
from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys
from pipeline.blocks import Ints, MicroBatch, upload

# Blocks per SDPA call. Each call stops at its last anchor, so smaller groups skip more of the hidden context.
GROUP_BLOCKS = 48
# A call over more keys is made again in the backward pass, so that its mask and its copy of them are not kept.
MOST_KEPT_KEYS = 2048


def _between(first: Ints, stop: Ints, keys: Ints, device: torch.device) -> Tensor:
    return upload((keys >= first[..., None]) & (keys < stop[..., None]), device)


def _over_context(query: Tensor, keys: Tensor, values: Tensor, extra: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """Each query sees the keys from its `first` to its `stop`, and the extra one."""
    index = torch.arange(len(keys), device=keys.device)
    mask = F.pad((index >= first[:, None]) & (index < stop[:, None]), (0, 1), value=True)
    keys, values = heads_first(keys, extra), heads_first(values, extra)
    mixed = F.scaled_dot_product_attention(query.transpose(0, 1)[None], keys, values, mask, scale=1.0, enable_gqa=True)
    return mixed[0].transpose(0, 1)


def _in_linear_memory(query: Tensor, keys: Tensor, *rest: Tensor) -> Tensor:
    if len(keys) <= MOST_KEPT_KEYS:
        return _over_context(query, keys, *rest)
    return checkpoint(_over_context, query, keys, *rest, use_reentrant=False, preserve_rng_state=False)


def sdpa_attention(rule: AttentionRule, batch: MicroBatch, block_size: int, device: torch.device) -> Attend:
    visible = VisibleKeys.of(rule, batch, block_size)
    own_mask = _between(visible.own_first, visible.own_stop, np.arange(block_size), device)[:, None, None]
    sizes = []
    spans = []
    ranges = []
    bounds = np.searchsorted(batch.anchors, batch.offsets)
    for sample_first, sample_stop in pairwise(bounds):
        for start in range(sample_first, sample_stop, GROUP_BLOCKS):
            blocks = slice(start, min(start + GROUP_BLOCKS, sample_stop))
            first = visible.context_first[blocks].ravel()
            stop = visible.context_stop[blocks].ravel()
            sizes.append(len(first))
            spans.append(slice(first.min(), stop.max()))
            ranges.append(upload(np.stack([first, stop]) - first.min(), device))

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        kv_heads, width = key.shape[-2:]
        scaled = query.float() * width**-0.5
        scores = torch.einsum("aqhgd,akhd->ahgqk", scaled.unflatten(2, (kv_heads, -1)), key.float())
        scores = scores.masked_fill(~own_mask, -torch.inf)
        own = torch.einsum("ahgqk,akhd->aqhgd", scores.softmax(-1), value.float()).flatten(2, 3)
        own_score = scores.logsumexp(-1).permute(0, 3, 1, 2).flatten(2)

        queries = torch.cat([scaled, own_score[..., None]], -1).flatten(0, 1).split(sizes)
        keys = F.pad(context_key.float(), (0, 1))
        values = F.pad(context_value.float(), (0, 1))
        extra = F.pad(keys.new_ones(1, kv_heads, 1), (width, 0))
        parts = [
            _in_linear_memory(part, keys[span], values[span], extra, *own_ranges)
            for part, span, own_ranges in zip(queries, spans, ranges, strict=True)
        ]
        context, own_weight = torch.cat(parts).unflatten(0, (-1, block_size)).split([width, 1], -1)
        return torch.addcmul(context, own_weight, own).to(query.dtype)

    return attend
