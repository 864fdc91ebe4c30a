"""Time and peak extra memory of several ways to do one thing."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _once(work: Work, device: torch.device) -> tuple[float, int]:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would hide this work's
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
    before = _resident("VmRSS")
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, _resident("VmHWM") - before


def compare(ways: dict[str, Work], device: torch.device, repeats: int) -> dict[str, dict[str, float]]:
    """Return medians. The ways take turns after a warm-up, so that a change in the machine's load meets them all."""
    rounds = [{name: _once(work, device) for name, work in ways.items()} for _ in range(1 + repeats)][1:]
    return {
        name: {
            "seconds": statistics.median(one[name][0] for one in rounds),
            "extra_bytes": statistics.median(one[name][1] for one in rounds),
        }
        for name in ways
    }
