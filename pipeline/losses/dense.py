"""The head written plainly: every logit at once, gradients by autograd. The fused head must equal it."""

import torch
from torch import Tensor

from pipeline.blocks import MicroBatch, upload
from pipeline.losses.head import HeadInput, HeadOutput, best_with_label
from pipeline.losses.terms import Denominators, Objective, SlotStatistics
from pipeline.target.vocabulary import Vocabulary


def dense_statistics(logits: Tensor, teacher_logits: Tensor, labels: Tensor, top_k: int) -> SlotStatistics:
    """Reduce logits [A, K, V] and labels [A, K]. Tokens tied with the teacher's k-th count as among its top k."""
    log_q = logits.log_softmax(-1)
    log_p = teacher_logits.log_softmax(-1)
    q = log_q.exp()
    p = log_p.exp()
    divergence = p * (log_p - log_q)
    top = teacher_logits >= teacher_logits.topk(min(top_k, p.shape[-1])).values[..., -1:]
    return SlotStatistics(
        ce=-log_q.gather(-1, labels[..., None])[..., 0],
        kl=divergence.sum(-1),
        top_kl=(divergence * top).sum(-1),
        overlap=torch.where(q < p, q, p).sum(-1),
    )


def dense_head(
    inputs: HeadInput,
    batch: MicroBatch,
    final_hidden: Tensor,
    vocabulary: Vocabulary,
    objective: Objective,
    totals: Denominators,
    candidates: int = 0,
) -> HeadOutput:
    device = final_hidden.device
    blocks, proposals, _ = inputs.hidden.shape
    valid = upload(batch.valid(proposals), device)
    labels = upload(batch.input_ids[batch.slot_indices(proposals, shift=1)], device)
    teacher = vocabulary.teacher_logits(final_hidden[upload(batch.slot_indices(proposals).ravel(), device)])
    logits = inputs.logits(vocabulary).float()
    slots = dense_statistics(logits, teacher.float().view(blocks, proposals, -1), labels, objective.top_k)
    loss, terms = objective.evaluate(slots, valid, totals)
    ids = best_with_label(logits, labels, candidates)
    return HeadOutput(loss, terms, slots.overlap.detach() * valid, ids, logits.gather(-1, ids))
