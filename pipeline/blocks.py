"""A micro-batch: packed samples, and the blocks drawn from them.

Everything here lives on the host, so that attention and the head can plan their work without asking the GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class MicroBatch:
    """T tokens of several samples laid end to end, and A blocks."""

    input_ids: Ints  # [T]
    offsets: Ints  # [samples + 1], where each sample starts
    anchors: Ints  # [A], ascending indices into the tokens
    valid_counts: Ints  # [A], how many of each block's first proposals are valid

    @classmethod
    def of_sample(cls, input_ids: Ints, supervised: Bools, anchors: Ints, proposals: int) -> "MicroBatch":
        ahead = np.append(supervised, np.zeros(proposals, bool))[anchors[:, None] + np.arange(1, proposals + 1)]
        return cls(input_ids, np.array([0, len(input_ids)]), anchors, ahead.cumprod(1).sum(1))

    @classmethod
    def join(cls, batches: Sequence["MicroBatch"]) -> "MicroBatch":
        shifts = np.cumsum([0] + [len(batch.input_ids) for batch in batches])
        shifted = list(zip(batches, shifts[:-1], strict=True))
        return cls(
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([*(batch.offsets[:-1] + shift for batch, shift in shifted), shifts[-1:]]),
            np.concatenate([batch.anchors + shift for batch, shift in shifted]),
            np.concatenate([batch.valid_counts for batch in batches]),
        )

    def samples(self) -> list[Ints]:
        return np.split(self.input_ids, self.offsets[1:-1])

    def positions(self) -> Ints:
        """Return [T]: each token's position in its own sample."""
        return np.arange(len(self.input_ids)) - np.repeat(self.offsets[:-1], np.diff(self.offsets))

    def valid(self, proposals: int) -> Bools:
        """Return [A, K]: whether each slot has a label."""
        return np.arange(proposals) < self.valid_counts[:, None]

    def slot_indices(self, proposals: int, shift: int = 0) -> Ints:
        """Return [A, K]: the index of each slot's previous token and teacher or, shifted by one, of its label.

        Invalid slots repeat the last valid one, so that nothing reads past its sample.
        """
        last = np.maximum(self.valid_counts - 1, 0)[:, None]
        return np.minimum(self.anchors[:, None] + np.minimum(np.arange(proposals), last) + shift, self.offsets[-1] - 1)


def upload(values: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
