"""The head used in training. It holds the logits of one chunk of whole blocks at a time, and none for backward.

For each chunk: logits of the valid slots, and of each teacher position once; a pass for the slots' statistics; the
loss and its slopes along those statistics; a pass that writes the closed-form gradient over the logits; and the
product that takes it back to the hidden states.
"""

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.blocks import Ints, MicroBatch, upload
from pipeline.losses.head import HeadInput, HeadOutput, best_with_label
from pipeline.losses.passes import RowPasses, TorchPasses
from pipeline.losses.terms import Denominators, Objective, SlotStatistics
from pipeline.target.cpu_products import linear, suits_onednn
from pipeline.target.vocabulary import Vocabulary

# Rows of logits, the drafter's and the teacher's together, held at once. Fewer make the matrix products inefficient.
CPU_CHUNK_ROWS = 768
GPU_CHUNK_ROWS = 4096
CHOSEN_SLOTS = 512


@dataclass(frozen=True)
class _Chunk:
    blocks: slice
    slots: Ints  # [N], indices into the chunk's blocks x K
    positions: Ints  # [P], the tokens whose final hidden states teach these slots
    teacher_of: Ints  # [N], indices into `positions`


class _Bias:
    """A drafter's low-rank bias, and its gradients so far."""

    def __init__(self, latent: Tensor, weight: Tensor) -> None:
        self.latent = latent  # [slots, rank]
        self.weight = weight  # [V, rank]
        self.latent_gradient = torch.zeros_like(latent)
        self.weight_gradient = torch.zeros_like(weight, dtype=torch.float32)  # every chunk adds to it


def _chunks(batch: MicroBatch, proposals: int, limit: int) -> Iterator[_Chunk]:
    valid = batch.valid(proposals)
    teachers = batch.slot_indices(proposals)
    stop = batch.anchors + batch.valid_counts
    seen = np.append(0, np.maximum.accumulate(stop)[:-1])
    cost = np.cumsum(batch.valid_counts + np.maximum(stop - np.maximum(batch.anchors, seen), 0))
    count = math.ceil(cost[-1] / limit)  # of even size, so that no chunk is left with a sliver
    bounds = np.unique([0, *np.searchsorted(cost, np.arange(1, count) * cost[-1] / count, "right"), len(cost)])
    for blocks in map(slice, bounds[:-1], bounds[1:]):
        if valid[blocks].any():
            positions, teacher_of = np.unique(teachers[blocks][valid[blocks]], return_inverse=True)
            yield _Chunk(blocks, np.flatnonzero(valid[blocks]), positions, teacher_of)


def _default_passes(device: torch.device) -> type[RowPasses]:
    if device.type == "cpu":
        return TorchPasses
    from pipeline.losses.kernels import TritonPasses

    return TritonPasses


def _logit_buffer(rows: int, head: Tensor) -> Tensor:
    if head.device.type != "cpu":
        return head.new_empty(rows, len(head))
    # Huge pages spare the matrix products tens of thousands of page faults.
    memory = mmap.mmap(-1, rows * len(head) * head.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=head.dtype).view(rows, len(head))


@torch.no_grad()
def _spread(values: Tensor, slots: Tensor, valid: Tensor) -> Tensor:
    """Spread [4, N] of the valid slots over [4, blocks, K], zero elsewhere."""
    return values.new_zeros(4, valid.numel()).index_copy_(1, slots, values).view(4, *valid.shape)


def fused_head(
    inputs: HeadInput,
    batch: MicroBatch,
    final_hidden: Tensor,
    vocabulary: Vocabulary,
    objective: Objective,
    totals: Denominators,
    candidates: int = 0,
    passes: type[RowPasses] | None = None,
    chunk_rows: int | None = None,
) -> HeadOutput:
    """Compute the loss. `inputs` are [A, K, ...] and `final_hidden` is [T, H]."""
    device = final_hidden.device
    head = vocabulary.head
    blocks, proposals, _ = inputs.hidden.shape
    passes = passes or _default_passes(device)
    chunk_rows = chunk_rows or (CPU_CHUNK_ROWS if device.type == "cpu" else GPU_CHUNK_ROWS)
    chunks = list(_chunks(batch, proposals, chunk_rows))
    valid = upload(batch.valid(proposals), device)
    labels = upload(batch.input_ids[batch.slot_indices(proposals, shift=1)].ravel(), device)
    buffer = _logit_buffer(max(len(chunk.slots) + len(chunk.positions) for chunk in chunks), head)

    hidden = inputs.hidden.flatten(0, 1)
    hidden_gradient = torch.zeros_like(hidden)
    bias = None
    if inputs.bias_latent is not None and inputs.bias_weight is not None:
        bias = _Bias(inputs.bias_latent.flatten(0, 1), inputs.bias_weight)
    overlap = torch.zeros_like(valid, dtype=torch.float32)
    candidate_ids = labels[:, None].repeat(1, candidates)
    loss = overlap.new_zeros(())
    terms: dict[str, Tensor] = {}

    for chunk in chunks:
        local = upload(chunk.slots, device)
        slots = local + int(chunk.blocks.start) * proposals
        chunk_valid = valid[chunk.blocks]
        with torch.no_grad():
            states = torch.cat([hidden[slots], final_hidden[upload(chunk.positions, device)]])
            # One product for both, so that the head is read once.
            both = linear(states, head) if suits_onednn(head) else torch.mm(states, head.T, out=buffer[: len(states)])
            logits, teacher = both.tensor_split([len(slots)])
            vocabulary.scale_and_cap(teacher)
            if bias:
                logits.addmm_(bias.latent[slots], bias.weight.T)
            candidate_ids[slots] = best_with_label(logits, labels[slots], candidates)
            rows = passes(logits, teacher, upload(chunk.teacher_of, device), labels[slots], objective.teacher_top_k)
            statistics = _spread(rows.statistics(), local, chunk_valid)
        with torch.enable_grad():
            by_name = SlotStatistics(*statistics.requires_grad_())
            share, term_shares = objective.evaluate(by_name, chunk_valid, totals)
            (slopes,) = torch.autograd.grad(share, statistics)
        with torch.no_grad():
            gradient = rows.gradient(slopes.flatten(1)[:, local])
            hidden_gradient[slots] = linear(gradient, head.T)
            if bias:
                bias.latent_gradient[slots] = gradient @ bias.weight
                bias.weight_gradient += gradient.T @ bias.latent[slots]
            overlap[chunk.blocks] = by_name.overlap
            loss += share
            terms = {name: terms.get(name, 0) + value for name, value in term_shares.items()}

    candidate_ids = candidate_ids.view(blocks, proposals, candidates)
    loss = _KnownGradients.apply(loss, [hidden_gradient], hidden)
    if bias:
        loss = _KnownGradients.apply(loss, [bias.latent_gradient, bias.weight_gradient], bias.latent, bias.weight)
    return HeadOutput(loss, terms, overlap, candidate_ids, _logits_at(inputs, head, candidate_ids))


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the tensors whose gradients have been worked out already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return scale, None, *(gradient * scale for gradient in ctx.saved_tensors)


class _ChosenLogits(torch.autograd.Function):
    """head[ids] . hidden, holding the chosen rows of the head for a few slots at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(head, ids)
        logits = hidden.new_empty(ids.shape, dtype=torch.float32)
        for start in range(0, len(ids), CHOSEN_SLOTS):
            slots = slice(start, start + CHOSEN_SLOTS)
            logits[slots] = torch.bmm(head[ids[slots]], hidden[slots, :, None])[..., 0]
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        head, ids = ctx.saved_tensors
        return F.embedding_bag(ids, head, per_sample_weights=gradient.to(head.dtype), mode="sum"), None, None


def _logits_at(inputs: HeadInput, head: Tensor, ids: Tensor) -> Tensor:
    if ids.numel() == 0:
        return ids.float()
    logits = _ChosenLogits.apply(inputs.hidden.flatten(0, 1), head, ids.flatten(0, 1)).view(ids.shape)
    if inputs.bias_latent is None or inputs.bias_weight is None:
        return logits
    return logits + (F.embedding(ids, inputs.bias_weight) @ inputs.bias_latent[..., None])[..., 0]
