"""Attention under a full query-by-key mask: the readable reference, and the benchmark's baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys, mask_function
from pipeline.blocks import Row, upload


def dense_mask(rule: AttentionRule, row: Row, rows: int, device: torch.device) -> Tensor:
    """[A * R, T + A * R]"""
    tokens, queries = len(row.input_ids), len(row.anchors) * rows
    visible = mask_function(upload(VisibleKeys.of(rule, row, rows).flat(tokens), device))
    query, key = torch.arange(queries, device=device)[:, None], torch.arange(tokens + queries, device=device)
    return visible(query, query, query, key)


def heads_first(*parts: Tensor) -> Tensor:
    """Join [..., heads, D] tensors along their length, as [1, heads, length, D]."""
    return torch.cat([part.flatten(0, -3) for part in parts]).transpose(0, 1)[None]


def dense_attention(rule: AttentionRule, row: Row, rows: int, device: torch.device) -> Attend:
    mask = dense_mask(rule, row, rows, device)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys, values = heads_first(context_key, key), heads_first(context_value, value)
        mixed = F.scaled_dot_product_attention(heads_first(query), keys, values, mask, enable_gqa=True)
        return mixed[0].transpose(0, 1).reshape(query.shape)

    return attend
