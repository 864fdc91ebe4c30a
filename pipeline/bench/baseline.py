"""What other trainers do: dense fp32 logits for student and teacher at every position, autograd, and a generic mask.

It computes only what its loss needs, and gives the same loss as the fused head.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from pipeline.attention.dense import dense_attention, heads_first
from pipeline.attention.flex import compiled_flex
from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys, mask_function
from pipeline.blocks import MicroBatch, upload
from pipeline.losses.terms import Denominators, Objective, SlotStatistics
from pipeline.target.vocabulary import Vocabulary


def baseline_loss(
    hidden: Tensor,
    batch: MicroBatch,
    final_hidden: Tensor,
    vocabulary: Vocabulary,
    objective: Objective,
    totals: Denominators,
) -> Tensor:
    """Score `hidden` [A, K, H]. The silent anchor goes through the head too, and is dropped afterwards."""
    device = hidden.device
    proposals = hidden.shape[1]

    def with_anchor_row(slots: Tensor) -> Tensor:
        return torch.cat([slots[:, :1], slots], 1)

    teachers = with_anchor_row(upload(batch.slot_indices(proposals), device))
    logits = F.linear(with_anchor_row(hidden), vocabulary.head).float()
    teacher_logits = F.linear(final_hidden[teachers], vocabulary.head).float()
    if set(objective.terms) == {"e2e_tv"}:
        overlap = torch.minimum(logits.softmax(-1), teacher_logits.softmax(-1)).sum(-1)
        ce = kl = torch.zeros_like(overlap)
    else:
        log_q = logits.log_softmax(-1)
        log_p = teacher_logits.log_softmax(-1)
        del logits, teacher_logits
        p = log_p.exp()
        labels = with_anchor_row(upload(batch.input_ids[batch.slot_indices(proposals, shift=1)], device))
        kl = (p * (log_p - log_q)).sum(-1)
        overlap = torch.minimum(log_q.exp(), p).sum(-1)
        ce = -log_q.detach().gather(-1, labels[..., None])[..., 0]
    slots = SlotStatistics(ce[:, 1:], kl[:, 1:], kl[:, 1:], overlap[:, 1:])
    return objective.evaluate(slots, upload(batch.valid(proposals), device), totals)[0]


@cache
def _compiled_mask_builder() -> Any:
    return torch.compile(create_block_mask)


def baseline_attention(rule: AttentionRule, batch: MicroBatch, block_size: int, device: torch.device) -> Attend:
    if device.type == "cpu":
        return dense_attention(rule, batch, block_size, device)
    tokens = len(batch.input_ids)
    queries = len(batch.anchors) * block_size
    visible = mask_function(upload(VisibleKeys.of(rule, batch, block_size).flat(tokens), device))
    mask = _compiled_mask_builder()(visible, None, None, queries, tokens + queries, device=device)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        inputs = heads_first(query), heads_first(context_key, key), heads_first(context_value, value)
        return compiled_flex()(*inputs, block_mask=mask, enable_gqa=True)[0].transpose(0, 1).reshape(query.shape)

    return attend
