"""What a micro-batch costs the host on its way from an engine to the store, beside a plain copy of its bytes."""

import mmap
import resource
import time
from collections import deque
from typing import Any, cast

import numpy as np
import torch

from actors.capture import Capture, Receipt
from actors.capture_buffer import CaptureBuffer
from actors.capturing import Capturing
from actors.engines.protocol import Engine
from actors.runtime.actor import Actor
from actors.runtime.hardware import Hardware
from actors.runtime.object_store import check_store
from actors.runtime.placement import reserve
from actors.runtime.pool import Call, Pool, Supervision
from actors.runtime.resources import ResourceRequest
from actors.stream import submit_capture
from actors.stream_bench import HIDDEN, TAPS, TIMEOUT, blank_states, time_copies
from pipeline.blocks import Crop
from pipeline.data.sampling.feeds import Bundle

IN_FLIGHT = 2
SAMPLES = 4
MOST_PASSES = 10


class _ReadyStates:
    """Delivers states that cost nothing to compute, in the way that every engine does."""

    def __init__(self, tokens: int) -> None:
        self._features = torch.ones(tokens, TAPS, HIDDEN, dtype=torch.bfloat16)
        self._final_hidden = torch.ones(tokens, HIDDEN, dtype=torch.bfloat16)

    def capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> None:
        for start, crop in samples.items():
            place = slice(start, start + crop.rows)
            buffer.write(start, self._features[place], self._final_hidden[place])


class Capturer:
    def __init__(self, hardware: Hardware, tokens: int) -> None:
        hardware.claim()
        self._tokens = tokens
        engine = cast(Engine, _ReadyStates(tokens))
        self._capturing = Capturing(engine, TAPS, HIDDEN, "bfloat16", cache=None, pulse=hardware.pulse)

    def begin_capture(self, bundle: Bundle) -> None:
        self._capturing.begin(bundle)

    def finish_capture(self) -> tuple[Receipt, Capture]:
        return self._capturing.finish()

    def processor_seconds(self) -> float:
        """Count every thread, so that work does not vanish by overlapping."""
        return time.process_time()

    def page_faults(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def copy_seconds(self, count: int) -> float:
        return time_copies(blank_states(self._tokens), count)

    def close(self) -> None:
        self._capturing.close()


def measure_capture(tokens: int, count: int = 24) -> dict[str, Any]:
    batch_bytes = tokens * (TAPS + 1) * HIDDEN * 2
    bundle = list(map(Crop.whole, np.array_split(np.zeros(tokens, np.int64), SAMPLES)))
    with (
        reserve([ResourceRequest("capturers", 1, gpus=0)], Hardware("cpu", "bfloat16", 1), TIMEOUT) as placements,
        Pool(
            placements["capturers"], Supervision(TIMEOUT, 0, print), lambda place: Actor(place, Capturer, tokens)
        ) as pool,
    ):
        check_store(batch_bytes, IN_FLIGHT, placements["capturers"])
        # Ray frees in bursts, so it takes a while to touch all the pages that a long run then uses again and again.
        for _ in range(MOST_PASSES):
            faults_before = pool.result(pool.submit(Capturer.page_faults))
            processor_start = pool.result(pool.submit(Capturer.processor_seconds))
            start = time.perf_counter()
            calls: deque[Call[Receipt]] = deque()
            for number in range(count + IN_FLIGHT):
                if number >= IN_FLIGHT:
                    pool.result(calls.popleft())
                if number < count:
                    calls.append(submit_capture(pool, bundle))
            seconds = time.perf_counter() - start
            processor_seconds = pool.result(pool.submit(Capturer.processor_seconds)) - processor_start
            fresh_bytes = (pool.result(pool.submit(Capturer.page_faults)) - faults_before) * mmap.PAGESIZE
            if fresh_bytes < batch_bytes / 4:
                break
        copy_seconds = pool.result(pool.submit(Capturer.copy_seconds, count))
    return {
        "batch_bytes": batch_bytes,
        "copies_worth": processor_seconds / copy_seconds,
        "wall_copies_worth": seconds / copy_seconds,
        "copy_gb_per_second": count * batch_bytes / copy_seconds / 1e9,
        "tokens_per_second": count * tokens / seconds,
    }
