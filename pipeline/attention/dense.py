"""Attention under a full query-by-key mask: the readable reference, and the benchmark's baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys, mask_function
from pipeline.blocks import MicroBatch, upload


def dense_mask(rule: AttentionRule, batch: MicroBatch, block_size: int, device: torch.device) -> Tensor:
    """Build the mask [A * R, T + A * R]."""
    tokens = len(batch.input_ids)
    queries = len(batch.anchors) * block_size
    visible = mask_function(upload(VisibleKeys.of(rule, batch, block_size).flat(tokens), device))
    query = torch.arange(queries, device=device)[:, None]
    key = torch.arange(tokens + queries, device=device)
    return visible(query, query, query, key)


def heads_first(*parts: Tensor) -> Tensor:
    """Join [..., heads, D] tensors along their length, as [1, heads, length, D]."""
    return torch.cat([part.flatten(0, -3) for part in parts]).transpose(0, 1)[None]


def dense_attention(rule: AttentionRule, batch: MicroBatch, block_size: int, device: torch.device) -> Attend:
    mask = dense_mask(rule, batch, block_size, device)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys = heads_first(context_key, key)
        values = heads_first(context_value, value)
        mixed = F.scaled_dot_product_attention(heads_first(query), keys, values, mask, enable_gqa=True)
        return mixed[0].transpose(0, 1).reshape(query.shape)

    return attend
