"""Shared memory that an engine writes a micro-batch's hidden states into, and that they are stored from.

It belongs to the target worker and has no name in any file system, so the kernel frees it however the processes end.
SGLang imports this module in every process on a machine where blockdraft is installed. Keep its imports light.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

UNWRITTEN, FINITE, NOT_FINITE = range(3)
CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
CACHED_TOKENS = 16  # on a CPU, as many are summed while the copy has them in the cache


@dataclass(frozen=True)
class BufferAddress:
    """All that another process needs to map a buffer."""

    owner: int  # a process id
    descriptor: int
    name: str  # since a descriptor's number is used again
    tokens: int
    taps: int
    hidden: int
    dtype: str


class CaptureBuffer:
    def __init__(self, address: BufferAddress) -> None:
        self.address = address
        dtype = getattr(torch, address.dtype)
        state_bytes = address.tokens * address.hidden * dtype.itemsize
        sizes = [state_bytes * address.taps, state_bytes, address.tokens, 1]
        with open(f"/proc/{address.owner}/fd/{address.descriptor}", "r+b") as file:
            file.truncate(sum(sizes))
            self._memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        # The status is [T]. The last byte changes with each chunk that the engine computes, kept or not.
        features, final_hidden, self.status, self.progress = self._memory.split(sizes)
        self.features = features.view(dtype).view(address.tokens, address.taps, address.hidden)
        self.final_hidden = final_hidden.view(dtype).view(address.tokens, address.hidden)
        self._is_pinned = False

    @classmethod
    def new(cls, tokens: int, taps: int, hidden: int, dtype: str) -> "CaptureBuffer":
        # Conda's builds of Python leave `os.memfd_create` out.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"blockdraft-capture", CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(BufferAddress(os.getpid(), descriptor, os.urandom(4).hex(), tokens, taps, hidden, dtype))

    def write_kept(
        self, start: int, spans: Iterable[list[int]], done: int, features: Tensor, final_hidden: Tensor
    ) -> None:
        """Take a chunk that follows `done` tokens of a sample whose rows begin at `start`. Copy only what is kept."""
        for first, stop in spans:
            kept = slice(max(first, done) - done, min(stop - done, len(final_hidden)))
            if kept.start < kept.stop:
                self.write(start + max(done - first, 0), features[kept], final_hidden[kept])
            start += stop - first
        self.progress += 1

    def write(self, start: int, features: Tensor, final_hidden: Tensor) -> None:
        """Copy states in from any device, and check them there. A NaN or an infinity carries through a sum."""
        if features.is_cuda and not self._is_pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), len(self._memory), 0))
            self._is_pinned = True
        tokens = len(final_hidden)
        place = slice(start, start + tokens)
        step = tokens if features.is_cuda else CACHED_TOKENS
        sums = []
        for states, stored in ((features, self.features[place]), (final_hidden, self.final_hidden[place])):
            for piece, destination in zip(states.split(step), stored.split(step), strict=True):
                destination.copy_(piece.view_as(destination))
                sums.append(piece.sum())
        self.status[place] = FINITE if torch.stack(sums).isfinite().all() else NOT_FINITE

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
            self._is_pinned = False
        if self.address.owner == os.getpid():
            os.close(self.address.descriptor)
