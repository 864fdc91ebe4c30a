"""The stream between real actors with no model on either side, beside a plain copy of the same bytes."""

import time
from itertools import repeat
from typing import Any

import numpy as np
import ray
from ray._private import internal_api

from actors.capture import Capture
from actors.capturer import Receipt
from actors.group import TrainerGroup
from actors.placement import Hardware, Need, check_store, reserve
from actors.pool import Pool, Supervision
from actors.stream import Stream
from pipeline.blocks import Row

TAPS, HIDDEN = 5, 4096  # Qwen3-8B: with the final state, 48 KiB a token in bf16
TIMEOUT = 300


def _states(tokens: int) -> Capture:
    return Capture(np.ones((tokens, TAPS, HIDDEN), np.int16), np.ones((tokens, HIDDEN), np.int16))


def _copy(source: Capture, destination: Capture) -> None:
    np.copyto(destination.features, source.features)
    np.copyto(destination.final_hidden, source.final_hidden)


class Sender:
    def __init__(self, hardware: Hardware, tokens: int) -> None:
        self._states = _states(tokens)

    def capture(self, row: Row) -> tuple[Receipt, Capture]:
        return Receipt(True, 0), self._states

    def close(self) -> None:
        """It holds nothing."""


class Receiver:
    """Reads every byte once, as a trainer's copy into pinned memory does."""

    def __init__(self, hardware: Hardware, tokens: int, rank: int, ranks: int) -> None:
        self._buffer = _states(tokens)

    def accumulate(self, capture: Capture) -> None:
        _copy(capture, self._buffer)


def store_bytes() -> int:
    """What is pinned in the cluster's stores, and all that was ever spilled. Released objects make way on demand."""
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    stats = internal_api.get_memory_info_reply(state).store_stats
    return stats.object_store_bytes_primary_copy + stats.spilled_bytes_total


def measure_stream(tokens: int, rows: int = 48, window: int = 4) -> dict[str, Any]:
    source, destination = _states(tokens), _states(tokens)
    row_bytes, row = source.features.nbytes + source.final_hidden.nbytes, Row(*[np.zeros(1, np.int64)] * 4)
    check_store(row_bytes, window)
    start = time.perf_counter()
    for _ in range(rows):
        _copy(source, destination)
    copy_seconds, seconds, peak = time.perf_counter() - start, 0.0, 0

    with (
        reserve([Need("capturers", 1, 0), Need("trainers", 1, 0)], Hardware("cpu", "bfloat16", 1), TIMEOUT) as seats,
        Pool(seats["capturers"], Supervision(TIMEOUT, 0, print), Sender, tokens) as senders,
        TrainerGroup(seats["trainers"], TIMEOUT, Receiver, tokens) as receivers,
    ):
        # The first pass warms the store's pages and watches its occupancy. The second is timed.
        for watching in (True, False):
            with Stream(repeat(row, rows), senders, receivers, window) as stream:
                start = time.perf_counter()
                for _ in range(rows):
                    receivers.accumulate(0, stream.next()[0])
                    peak = max(peak, store_bytes()) if watching else peak
                while running := receivers.running():
                    stream.wait(running)
                seconds = time.perf_counter() - start
    return {
        "row_bytes": row_bytes,
        "window": window,
        "gb_per_second": rows * row_bytes / seconds / 1e9,
        "copy_gb_per_second": rows * row_bytes / copy_seconds / 1e9,
        "peak_rows_in_store": peak / row_bytes,
    }
