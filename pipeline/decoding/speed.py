"""Speed at a fixed number of running requests, and what follows from it."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from pipeline.decoding.requests import Generation


def on_full_batches(generations: Sequence[Generation], concurrency: int) -> list[Generation]:
    """Return those that ended before the batch began to drain, as it does when no request is left to take a place."""
    return sorted(generations, key=lambda one: one.ended)[: len(generations) - concurrency + 1]


def tokens_per_second(generations: Sequence[Generation], concurrency: int) -> float:
    """Each running request gets the pace that these had, from their prefill to their last token."""
    tokens = sum(len(one.output_ids) for one in generations)
    return concurrency * tokens / sum(one.ended - one.began for one in generations)


def break_even(speedups: dict[int, float]) -> float | None:
    """Return the load at which the speed-up first falls through 1, by interpolation on logarithmic axes."""
    for (low, before), (high, after) in pairwise(sorted(speedups.items())):
        if before > 1 >= after:
            return low * (high / low) ** (math.log(before) / math.log(before / after))
    return None


def speedups_by_proposals(by_position: Sequence[float], speedup: float, drafter_share: float) -> list[float]:
    """Estimate the speed-up with 1 to K proposals, from the one measured with K.

    Beyond a plain step, a round is taken to cost the drafter's layers, `drafter_share` of a step, and an equal part
    of the rest for each proposal.
    """
    lengths = [1 + accepted for accepted in accumulate(by_position)]
    cost = lengths[-1] / speedup
    fixed = min(cost, 1 + drafter_share)
    each = (cost - fixed) / len(lengths)
    return [length / (fixed + proposals * each) for proposals, length in enumerate(lengths, 1)]
