"""The stream between real actors with no model on either side, beside a plain copy of the same bytes."""

import time
from itertools import repeat
from typing import Any

import numpy as np
import ray
from ray._private import internal_api

from actors.capture import Capture, Receipt
from actors.runtime.actor import Actor
from actors.runtime.group import Group
from actors.runtime.hardware import Hardware
from actors.runtime.object_store import check_store
from actors.runtime.placement import reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import ResourceRequest
from actors.stream import Stream, Window
from pipeline.blocks import Crop, MicroBatch
from pipeline.data.sampling.feeds import Bundle, Feed

TAPS, HIDDEN = 5, 4096  # Qwen3-8B: with the final state, 48 KiB a token in bf16
TIMEOUT = 300


def blank_states(tokens: int) -> Capture:
    return Capture(np.ones((tokens, TAPS, HIDDEN), np.int16), np.ones((tokens, HIDDEN), np.int16))


def _copy(source: Capture, destination: Capture) -> None:
    np.copyto(destination.features, source.features)
    np.copyto(destination.final_hidden, source.final_hidden)


class Sender:
    def __init__(self, hardware: Hardware, tokens: int) -> None:
        self._states = blank_states(tokens)

    def begin_capture(self, bundle: Bundle) -> None:
        """Do nothing: the states are ready."""

    def finish_capture(self) -> tuple[Receipt, Capture]:
        return Receipt(), self._states

    def close(self) -> None:
        """Do nothing: it holds no engine."""


class Receiver:
    """Reads every byte once, as a trainer's copy into pinned memory does."""

    def __init__(self, hardware: Hardware, tokens: int) -> None:
        self._buffer = blank_states(tokens)

    def accumulate(self, capture: Capture) -> None:
        _copy(capture, self._buffer)


def store_bytes() -> int:
    """Count what is pinned in the cluster's stores, and all that was ever spilled. What is released makes way."""
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    stats = internal_api.get_memory_info_reply(state).store_stats
    return stats.object_store_bytes_primary_copy + stats.spilled_bytes_total


def time_copies(source: Capture, count: int) -> float:
    destination = blank_states(len(source.features))
    start = time.perf_counter()
    for _ in range(count):
        _copy(source, destination)
    return time.perf_counter() - start


def measure_stream(tokens: int, count: int = 48, window: int = 4) -> dict[str, Any]:
    source = blank_states(tokens)
    batch_bytes = source.features.nbytes + source.final_hidden.nbytes
    ids = np.zeros(2, np.int64)
    feed = Feed.alone(MicroBatch.of_sample(ids, ids == 0, ids[:1], 1), [Crop.whole(ids)])
    copy_seconds = time_copies(source, count)
    requests = [ResourceRequest("capturers", count=1, gpus=0), ResourceRequest("trainers", count=1, gpus=0)]
    supervision = Supervision(TIMEOUT, restarts=0, warn=print)
    peak_bytes = 0

    with (
        reserve(requests, Hardware("cpu", "bfloat16", threads=1), TIMEOUT) as placements,
        Pool(placements["capturers"], supervision, lambda place: Actor(place, Sender, tokens)) as senders,
        Group([Actor(placements["trainers"][0], Receiver, tokens)], TIMEOUT) as receivers,
    ):
        check_store(batch_bytes, window, *placements.values())
        # The first pass warms the store's pages and watches its occupancy. The second is timed.
        for watching in (True, False):
            with Stream(repeat((feed, 0), count), senders, receivers, Window(window)) as stream:
                start = time.perf_counter()
                for _ in range(count):
                    stream.hand_over(lambda captures, finite: receivers.send(0, Receiver.accumulate, captures[0]))
                    if watching:
                        peak_bytes = max(peak_bytes, store_bytes())
                receivers.finish()
                seconds = time.perf_counter() - start
    return {
        "row_bytes": batch_bytes,
        "window": window,
        "gb_per_second": count * batch_bytes / seconds / 1e9,
        "copy_gb_per_second": count * batch_bytes / copy_seconds / 1e9,
        "peak_rows_in_store": peak_bytes / batch_bytes,
    }
