"""The fused head's passes over rows of logits, in PyTorch. `kernels.py` has the same two passes for GPUs."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

# Logits per tile. A tile, its teacher and one scratch copy stay in a CPU's cache for all of their operations.
TILE_ELEMENTS = 800_000


class RowPasses(Protocol):
    """Works on one chunk. It may overwrite both of its logit tensors."""

    def __init__(self, logits: Tensor, teacher: Tensor, teacher_of: Tensor, labels: Tensor, top_k: int) -> None:
        """Take logits [N, V] of N slots and [P, V] of P positions; each slot's position [N] and label [N]."""

    def statistics(self) -> Tensor:
        """Return [4, N], in the order of `SlotStatistics`."""

    def gradient(self, slopes: Tensor) -> Tensor:
        """Turn the loss's slopes [4, N] along the statistics into its gradient [N, V], written over the logits.

        ce gives q - [label], kl gives q - p, top_kl gives q sum_top(p) - p [top], and overlap gives
        q (m - sum(q m)) with m = [q < p].
        """


class TorchPasses:
    def __init__(self, logits: Tensor, teacher: Tensor, teacher_of: Tensor, labels: Tensor, top_k: int) -> None:
        self._logits = logits
        self._q = logits.float()
        self._p = teacher.float()
        self._teacher_of = teacher_of
        self._labels = labels[:, None]
        self._tile_rows = max(2, TILE_ELEMENTS // logits.shape[1]) // 2 * 2
        self._scratch = self._q.new_empty(2, min(self._tile_rows, len(logits)), logits.shape[1])
        self._threshold = self._p.new_empty(len(teacher), 1) if top_k else None
        self._negative_entropy = self._p.new_empty(len(teacher))
        for rows in self._tiles(len(teacher), self._scratch.shape[1]):
            p = self._p[rows]
            log_p = torch.log_softmax(p, -1, out=self._scratch[0, : len(p)])
            torch.exp(log_p, out=p)
            torch.sum(log_p.mul_(p), -1, out=self._negative_entropy[rows])
            if self._threshold is not None:
                self._threshold[rows] = p.topk(min(top_k, p.shape[1])).values[:, -1:]

    def statistics(self) -> Tensor:
        result = self._q.new_zeros(4, len(self._q))
        for rows, log_q, p, scratch in self._slot_tiles():
            ce, kl, top_kl, overlap = result[:, rows]
            torch.log_softmax(log_q, -1, out=log_q)
            torch.neg(log_q.gather(1, self._labels[rows])[:, 0], out=ce)
            torch.sum(torch.mul(p, log_q, out=scratch), -1, out=kl)
            if self._threshold is not None:
                top = self._top(p, rows)
                torch.sum(torch.xlogy(top, top) - top * log_q, -1, out=top_kl)
            torch.sum(torch.minimum(log_q.exp_(), p, out=scratch), -1, out=overlap)
            torch.sub(self._negative_entropy[self._teacher_of[rows]], kl, out=kl)
        return result

    def gradient(self, slopes: Tensor) -> Tensor:
        for rows, q, p, scratch in self._slot_tiles():
            ce, kl, top_kl, overlap = slopes[:, rows, None]
            # q where q < p, and 0 elsewhere. This is ReLU's backward kernel: `where` and boolean masks are far slower.
            below = torch.ops.aten.threshold_backward(q, torch.sub(p, q, out=scratch), 0, grad_input=scratch)
            q.mul_(ce + kl - overlap * below.sum(-1, keepdim=True) + self._top_mass(p, rows) * top_kl)
            q.addcmul_(below, overlap).addcmul_(p, kl, value=-1)
            if self._threshold is not None:
                q.addcmul_(self._top(p, rows), top_kl, value=-1)
        ce_slopes, *_ = slopes
        self._q.scatter_add_(1, self._labels, -ce_slopes[:, None])
        return self._logits.copy_(self._q)

    def _top(self, p: Tensor, rows: slice) -> Tensor:
        assert self._threshold is not None
        return p * (p >= self._threshold[self._teacher_of[rows]])

    def _top_mass(self, p: Tensor, rows: slice) -> Tensor | float:
        return 0.0 if self._threshold is None else self._top(p, rows).sum(-1, keepdim=True)

    @staticmethod
    def _tiles(total: int, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, total, size))

    def _slot_tiles(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        for rows in self._tiles(len(self._q), self._tile_rows):
            q = self._q[rows]
            p, scratch = self._scratch[:, : len(q)]
            yield rows, q, torch.index_select(self._p, 0, self._teacher_of[rows], out=p), scratch
