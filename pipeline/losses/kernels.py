"""The fused head's row passes as Triton kernels: one program a row, with every reduction in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WARPS = 8


@triton.jit
def _log_sum_exp(row: tl.tensor, vocab: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    peak = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, vocab, block):
        columns = start + tl.arange(0, block)
        logits = tl.load(row + columns, mask=columns < vocab, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))
        peak = new_peak
    return peak + tl.log(total)


@triton.jit
def normaliser_kernel(logits: tl.tensor, out: tl.tensor, vocab: tl.constexpr, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + row, _log_sum_exp(logits + row * vocab, vocab, block))


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    teacher: tl.tensor,
    teacher_of: tl.tensor,
    labels: tl.tensor,
    per_teacher: tl.tensor,  # [P, 2]: normaliser, and the least logit among the top k
    out: tl.tensor,  # [N, 7]: ce, kl, top_kl, overlap, normaliser, sum(q m), sum_top(p)
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(teacher_of + row)
    student_row = logits + row * vocab
    teacher_row = teacher + position * vocab
    teacher_normaliser = tl.load(per_teacher + 2 * position)
    threshold = tl.load(per_teacher + 2 * position + 1)
    normaliser = _log_sum_exp(student_row, vocab, block)
    kl = tl.zeros((block,), tl.float32)
    top_kl = tl.zeros((block,), tl.float32)
    overlap = tl.zeros((block,), tl.float32)
    below = tl.zeros((block,), tl.float32)
    top_mass = tl.zeros((block,), tl.float32)
    for start in range(0, vocab, block):
        columns = start + tl.arange(0, block)
        inside = columns < vocab
        # Past the end, a finite but hopeless logit gives p = q = 0 and no NaN.
        log_q = tl.where(inside, tl.load(student_row + columns, mask=inside).to(tl.float32), -1e30) - normaliser
        teacher_logits = tl.where(inside, tl.load(teacher_row + columns, mask=inside).to(tl.float32), -1e30)
        log_p = teacher_logits - teacher_normaliser
        q = tl.exp(log_q)
        p = tl.exp(log_p)
        divergence = p * (log_p - log_q)
        kl += divergence
        top_kl += tl.where(teacher_logits >= threshold, divergence, 0.0)
        top_mass += tl.where(teacher_logits >= threshold, p, 0.0)
        overlap += tl.where(q < p, q, p)
        below += tl.where(q < p, q, 0.0)
    result = out + 7 * row
    tl.store(result, normaliser - tl.load(student_row + tl.load(labels + row)).to(tl.float32))
    tl.store(result + 1, tl.sum(kl))
    tl.store(result + 2, tl.sum(top_kl))
    tl.store(result + 3, tl.sum(overlap))
    tl.store(result + 4, normaliser)
    tl.store(result + 5, tl.sum(below))
    tl.store(result + 6, tl.sum(top_mass))


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    teacher: tl.tensor,
    teacher_of: tl.tensor,
    labels: tl.tensor,
    per_teacher: tl.tensor,
    per_slot: tl.tensor,  # what statistics_kernel wrote
    slopes: tl.tensor,  # [N, 4]
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(teacher_of + row)
    label = tl.load(labels + row)
    teacher_normaliser = tl.load(per_teacher + 2 * position)
    threshold = tl.load(per_teacher + 2 * position + 1)
    ce = tl.load(slopes + 4 * row)
    kl = tl.load(slopes + 4 * row + 1)
    top_kl = tl.load(slopes + 4 * row + 2)
    overlap = tl.load(slopes + 4 * row + 3)
    normaliser = tl.load(per_slot + 7 * row + 4)
    on_q = ce + kl - overlap * tl.load(per_slot + 7 * row + 5) + top_kl * tl.load(per_slot + 7 * row + 6)
    for start in range(0, vocab, block):
        columns = start + tl.arange(0, block)
        inside = columns < vocab
        student_logits = tl.load(logits + row * vocab + columns, mask=inside, other=-float("inf")).to(tl.float32)
        teacher_logits = tl.load(teacher + position * vocab + columns, mask=inside, other=-float("inf")).to(tl.float32)
        q = tl.exp(student_logits - normaliser)
        p = tl.exp(teacher_logits - teacher_normaliser)
        gradient = q * (on_q + tl.where(q < p, overlap, 0.0)) - tl.where(columns == label, ce, 0.0)
        gradient -= p * (kl + tl.where(teacher_logits >= threshold, top_kl, 0.0))
        tl.store(logits + row * vocab + columns, gradient.to(logits.dtype.element_ty), mask=inside)


class TritonPasses:
    def __init__(self, logits: Tensor, teacher: Tensor, teacher_of: Tensor, labels: Tensor, top_k: int) -> None:
        vocab = logits.shape[1]
        self._sizes = {"vocab": vocab, "block": min(BLOCK, triton.next_power_of_2(vocab)), "num_warps": WARPS}
        normaliser = teacher.new_empty(len(teacher), dtype=torch.float32)
        normaliser_kernel[(len(teacher),)](teacher, normaliser, **self._sizes)
        threshold = teacher.topk(min(top_k, vocab)).values[:, -1] if top_k else torch.full_like(normaliser, torch.inf)
        per_teacher = torch.stack([normaliser, threshold.float()], 1)
        self._logits = logits
        self._per_slot = normaliser.new_empty(len(logits), 7)
        self._arguments = (logits, teacher, teacher_of, labels, per_teacher, self._per_slot)

    def statistics(self) -> Tensor:
        statistics_kernel[(len(self._logits),)](*self._arguments, **self._sizes)
        return self._per_slot[:, :4].T

    def gradient(self, slopes: Tensor) -> Tensor:
        gradient_kernel[(len(self._logits),)](*self._arguments, slopes.T.contiguous(), **self._sizes)
        return self._logits
