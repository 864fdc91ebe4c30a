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


def spans_in(marks: Bools) -> Ints:
    """Return [n, 2]: where each run of marks starts and stops."""
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2)


@dataclass(frozen=True)
class Crop:
    """Tokens for the target to read, and the spans of them whose states are kept. Each kept token has one row."""

    input_ids: Ints
    spans: Ints  # [n, 2], ascending and apart

    @classmethod
    def whole(cls, input_ids: Ints) -> "Crop":
        return cls(input_ids, np.array([[0, len(input_ids)]]))

    @classmethod
    def around(cls, input_ids: Ints, supervised: Bools, reach: int | None) -> "Crop":
        """Keep what is supervised, and the `reach` tokens before that, which a block can see. None keeps all."""
        if reach is None:
            return cls.whole(input_ids)
        firsts, stops = spans_in(supervised).T
        firsts = np.maximum(firsts - reach, 0)
        is_gap = firsts[1:] > stops[:-1]
        return cls(input_ids, np.stack([firsts[np.append(True, is_gap)], stops[np.append(is_gap, True)]], 1))

    @property
    def rows(self) -> int:
        return int(np.diff(self.spans).sum())

    @property
    def is_whole(self) -> bool:
        return self.rows == len(self.input_ids)

    def positions(self) -> Ints:
        return np.concatenate([np.arange(first, stop) for first, stop in self.spans])


@dataclass(frozen=True)
class MicroBatch:
    """The T kept tokens of several samples laid end to end, and A blocks."""

    input_ids: Ints  # [T]
    positions: Ints  # [T], each token's in its own sample
    offsets: Ints  # [samples + 1], where each sample starts
    anchors: Ints  # [A], ascending indices into the tokens
    valid_counts: Ints  # [A], how many of each block's first proposals are valid

    @classmethod
    def of_sample(cls, input_ids: Ints, supervised: Bools, anchors: Ints, proposals: int) -> "MicroBatch":
        ahead = np.append(supervised, np.zeros(proposals, bool))[anchors[:, None] + np.arange(1, proposals + 1)]
        tokens = len(input_ids)
        return cls(input_ids, np.arange(tokens), np.array([0, tokens]), anchors, ahead.cumprod(1).sum(1))

    @classmethod
    def join(cls, batches: Sequence["MicroBatch"]) -> "MicroBatch":
        shifts = np.cumsum([0] + [len(batch.input_ids) for batch in batches])
        shifted = list(zip(batches, shifts[:-1], strict=True))
        return cls(
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([batch.positions for batch in batches]),
            np.concatenate([*(batch.offsets[:-1] + shift for batch, shift in shifted), shifts[-1:]]),
            np.concatenate([batch.anchors + shift for batch, shift in shifted]),
            np.concatenate([batch.valid_counts for batch in batches]),
        )

    def samples(self) -> list[Ints]:
        return np.split(self.input_ids, self.offsets[1:-1])

    def cropped(self, crop: Crop) -> "MicroBatch":
        """Cut one whole sample down. All that a block reads lies in one span, so indices still count positions."""
        kept = crop.positions()
        anchors = np.searchsorted(kept, self.anchors)
        return MicroBatch(self.input_ids[kept], kept, np.array([0, len(kept)]), anchors, self.valid_counts)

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
