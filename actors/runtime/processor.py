"""What the processor of this process can do, within its container's limits."""

import os
import statistics
import time
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import torch
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus

from pipeline.target.cpu_products import linear

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last are ARM's
TIMED_SECONDS = 0.15  # for each of the two rates
ROWS = 128


@dataclass(frozen=True)
class Processor:
    cores: int
    memory: int  # bytes
    flops: float  # of one core, in a product of many rows
    bandwidth: float  # the bytes of weights that one core reads in a second, for one row


def has_bf16() -> bool:
    """Tell whether the processor has bf16 instructions. Emulated, bf16 is many times slower than fp32."""
    return any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))


def cores() -> int:
    return max(1, min(int(get_num_cpus(override_docker_cpu_warning=True)), len(os.sched_getaffinity(0))))


@cache
def timed_processor(dtype: str) -> Processor:
    kind = getattr(torch, dtype)
    weights = torch.ones(48 // kind.itemsize, 1536, 1024, dtype=kind)  # 75 MB, which a core's caches do not hold
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    reading, computing = (_product_seconds(weights, rows) for rows in (1, ROWS))
    torch.set_num_threads(threads)
    return Processor(
        cores(), get_system_memory(), 2 * ROWS * weights[0].numel() / computing, weights[0].nbytes / reading
    )


def _product_seconds(weights: torch.Tensor, rows: int) -> float:
    """Return the mean of the quicker half. Other work on the machine only ever adds time, as does the first call."""
    x = torch.ones(rows, weights.shape[-1], dtype=weights.dtype)
    in_turn = cycle(weights)
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < TIMED_SECONDS:
        start = time.thread_time()
        linear(x, next(in_turn))
        seconds.append(time.thread_time() - start)
    return statistics.fmean(sorted(seconds)[: len(seconds) // 2])
