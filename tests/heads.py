"""Checks of the fused head that run on the CPU passes, the interpreted kernels and the GPU alike."""

import torch
from torch.testing import assert_close

from pipeline.losses.dense import dense_head, dense_statistics
from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadInput
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny


def loss_and_gradients(drafter, batch, objective, head):
    totals = objective.denominators(batch.valid_counts, drafter.config.proposals)
    loss, figures = MicroBatchLoss(drafter, tiny.vocabulary(), head)(
        batch, *tiny.random_states(batch), objective, totals
    )
    names, parameters = zip(*drafter.named_parameters(), strict=True)
    return figures, dict(zip(names, torch.autograd.grad(2 * loss, parameters), strict=True))


def assert_same_as_dense(objective, vocab, passes, device="cpu", chunk_rows=24):
    torch.manual_seed(0)
    batch = tiny.random_batch((9, 7), 3, vocab=vocab)
    shapes = ((len(batch.anchors), 3, 16), (len(batch.anchors), 3, 4), (vocab, 4))
    sources = [torch.randn(shape, device=device).requires_grad_() for shape in shapes]
    head = torch.randn(vocab, 16, device=device) / 2
    final_hidden = torch.randn(16, 16, device=device)
    vocabulary = Vocabulary(head, head, logit_scale=1.5, logit_cap=8.0)
    arguments = (
        HeadInput(*sources),
        batch,
        final_hidden,
        vocabulary,
        objective,
        objective.denominators(batch.valid_counts, 3),
    )
    valid = torch.tensor(batch.valid(3), device=device)
    results = []
    for output in (fused_head(*arguments, 2, passes, chunk_rows), dense_head(*arguments, 2)):
        gradients = torch.autograd.grad(output.loss + output.candidate_logits[valid].sin().mean(), sources)
        results.append((output.loss, output.terms, output.overlap, output.candidate_ids[valid], gradients))
    assert_close(*results, atol=2e-5, rtol=1e-3)


def tv_gradient_error(passes, device="cpu"):
    """With bf16 logits whose overlap is 0.98, where a bf16 softmax would get the sign of p - q wrong."""
    torch.manual_seed(0)
    teacher = torch.randn(4, 5000, device=device)
    logits = (teacher + 0.05 * torch.randn_like(teacher)).bfloat16()
    teacher = teacher.bfloat16()
    index = torch.arange(4, device=device)
    exact = logits.double().requires_grad_()
    overlap = dense_statistics(exact, teacher.double(), index, 1).overlap
    assert 0.975 < overlap.mean() < 0.985
    (expected,) = torch.autograd.grad(-overlap.sum(), exact)
    rows = passes(logits, teacher, index, index, 0)
    slopes = torch.zeros_like(rows.statistics())
    slopes[3] = -1
    return float((rows.gradient(slopes) - expected).norm() / expected.norm())
