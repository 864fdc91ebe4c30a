"""From the timings of single requests to speeds, and to their ratios with intervals."""

import math
import statistics
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from actors.engines.trials import Timing
from pipeline.decoding.statistics import margin
from pipeline.serving.figures import ArmUnderLoad, Interval

FEWEST_TIMED = 5  # prompts, for an interval


@dataclass(frozen=True)
class Sample:
    load: int
    round: int
    prompt: int
    timing: Timing


def loads_in(samples: list[Sample]) -> list[int]:
    return sorted({sample.load for sample in samples})


def at(load: int, samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.load == load]


def tokens_per_second(samples: list[Sample]) -> float:
    """Every running request is taken to have the pace of the timed ones. Over several loads, the geometric mean."""
    speeds = []
    for load in loads_in(samples):
        timings = [sample.timing for sample in at(load, samples)]
        speeds.append(load * sum(one.tokens for one in timings) / sum(one.seconds for one in timings))
    return statistics.geometric_mean(speeds)


def speedup(samples: list[Sample], base: list[Sample]) -> tuple[float, Interval]:
    """Each round has prompts of its own, so the rounds differ by the machine's noise and by their prompts together.

    A few rounds may agree by luck, so the interval is never narrower than the one over prompts.
    """
    ratio = tokens_per_second(samples) / tokens_per_second(base)
    if len({sample.prompt for sample in samples}) < FEWEST_TIMED:
        return ratio, None

    def without(unit: str, number: int) -> float:
        ours, theirs = ([one for one in own if getattr(one, unit) != number] for own in (samples, base))
        return math.log(tokens_per_second(ours) / tokens_per_second(theirs))

    half = max(
        margin([without(unit, number) for number in {getattr(sample, unit) for sample in samples}])
        for unit in ("round", "prompt")
    )
    return ratio, [ratio * math.exp(-half), ratio * math.exp(half)]


def under_load(load: int, samples: list[Sample], plain: list[Sample]) -> ArmUnderLoad:
    own = at(load, samples)
    return ArmUnderLoad(
        load,
        tokens_per_second(own),
        *speedup(own, at(load, plain)),
        first_token_seconds=statistics.median(sample.timing.first_token_seconds for sample in own),
        p95_seconds=float(np.percentile([sample.timing.seconds for sample in own], 95)),
    )


def break_even(speedups: dict[int, float]) -> float | None:
    """Return the load at which the speed-up first falls through 1, by interpolation on logarithmic axes."""
    for (low, before), (high, after) in pairwise(sorted(speedups.items())):
        if before > 1 >= after:
            return low * (high / low) ** (math.log(before) / math.log(before / after))
    return None
