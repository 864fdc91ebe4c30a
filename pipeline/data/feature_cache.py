"""Captured hidden states on disk, so that later epochs and reruns skip the target.

An entry is the kept rows of a sample's states as raw bytes, then their CRC-32. One that is short or altered counts as
a miss.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from pipeline.blocks import Crop
from pipeline.files import PRIVATE_FILE, PRIVATE_FOLDER, digest, make_private

FORMAT_VERSION = 1
ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.states")


class FeatureCache:
    """Several processes may share a folder.

    Training reads samples in cycles, where dropping the oldest entry would drop the next one needed. So a full cache
    evicts only what other targets or taps left behind, and otherwise stops growing.
    """

    def __init__(self, folder: Path, budget_bytes: int, *identity: object) -> None:
        """Open the folder. `identity` is all that decides the states but the tokens: target, taps, dtype and engine."""
        self._folder = folder
        self._budget = budget_bytes
        self._prefix = digest([FORMAT_VERSION, *identity])[:16]
        self._lock = FileLock(folder / ".lock")
        self._ledger = folder / ".bytes"
        self._partial = folder / ".partial"
        self._foreign: list[Path] = []
        with suppress(OSError):
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with self._lock:
                self._partial.unlink(missing_ok=True)
                entries = sorted(self._entries(), key=lambda file: -file.stat().st_mtime)
                for file in entries:  # on this node, whose disk the driver may not see
                    make_private(file)
                self._foreign = [file for file in entries if not file.name.startswith(self._prefix)]
                self._ledger.write_text(str(sum(file.stat().st_size for file in entries)))

    def get(self, crop: Crop, parts: list[Tensor]) -> bool:
        """Fill the contiguous host tensors `parts`, and say whether that worked. A whole sample serves any crop."""
        if self._read(self._path(crop), parts):
            return True
        path = self._path(Crop.whole(crop.input_ids))
        if crop.is_whole or not os.path.exists(path):
            return False
        whole = [part.new_empty(len(crop.input_ids), *part.shape[1:]) for part in parts]
        if not self._read(path, whole):
            return False
        for states, part in zip(whole, parts, strict=True):
            torch.index_select(states, 0, torch.from_numpy(crop.positions()), out=part)
        return True

    def _read(self, path: Path, parts: list[Tensor]) -> bool:
        checksum = 0
        try:
            with path.open("rb") as file:
                for part in map(_as_bytes, parts):
                    file.readinto(part)
                    checksum = zlib.crc32(part, checksum)
                if file.read(5) == checksum.to_bytes(4, "little"):
                    return True
            path.unlink()
        except OSError:
            pass
        return False

    def put(self, crop: Crop, parts: list[Tensor]) -> None:
        """Store the sample if there is room in the budget and on the disk."""
        path = self._path(crop)
        size = sum(part.nbytes for part in parts) + 4
        with suppress(OSError), self._lock:
            if path.exists() or not self._reserve(size):
                return
            try:
                self._partial.touch(PRIVATE_FILE)  # states give their tokens away
                with self._partial.open("wb") as file:
                    checksum = 0
                    for part in map(_as_bytes, parts):
                        file.write(part)
                        checksum = zlib.crc32(part, checksum)
                    file.write(checksum.to_bytes(4, "little"))
                self._partial.replace(path)
            except OSError:
                # Leave what space remains to the checkpoints.
                self._budget = 0
                self._partial.unlink()

    def _reserve(self, size: int) -> bool:
        """Make room if possible. The ledger rises before a write, so a kill leaves it too high, never too low."""
        noted = self._ledger.read_bytes()
        used = int(noted) if noted.isdigit() else sum(file.stat().st_size for file in self._entries())
        while used + size > self._budget >= size and self._foreign:
            with suppress(FileNotFoundError):
                file = self._foreign.pop()
                freed = file.stat().st_size
                file.unlink()
                used -= freed
        fits = used + size <= self._budget
        if fits:
            used += size
        self._ledger.write_text(str(used))
        return fits

    def _entries(self) -> Iterator[Path]:
        return (file for file in self._folder.iterdir() if ENTRY.fullmatch(file.name))

    def _path(self, crop: Crop) -> Path:
        key = crop.input_ids if crop.is_whole else np.concatenate([crop.input_ids, [-1], crop.spans.ravel()])
        return self._folder / f"{self._prefix}-{hashlib.sha256(key.astype('<i8').tobytes()).hexdigest()[:32]}.states"


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
