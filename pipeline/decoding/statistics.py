"""Accepted length, and what goes with it, from the rounds of many generations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from pipeline.serving.figures import Acceptance, ByContext, Comparison, Interval

FEWEST_PROMPTS = 3  # for an interval
FIRST_BIN = 256  # prompts' tokens. Each further bin ends at twice the one before.
Counts = Sequence[Sequence[float]]  # entry [i][n] counts the rounds of prompt i that accepted n proposals
Floats = np.typing.NDArray[np.float64]


@dataclass(frozen=True)
class Score:
    """The accepted lengths of one step's weights on the held-out prompts."""

    step: int
    expected_greedy: float
    expected_sampled: float
    accept_length: float


def acceptance(accepted_counts: Counts) -> Acceptance:
    """Rounds of one prompt are not independent, so the interval is over whole prompts."""
    counts = _table(accepted_counts)
    decoded = counts[counts.sum(1) > 0]
    length = _length(counts.sum(0))
    interval = None
    if len(decoded) >= FEWEST_PROMPTS:
        half = margin(_lengths_without_each(decoded))
        interval = [max(1.0, length - half), min(float(counts.shape[1]), length + half)]
    by_position = counts.sum(0)[::-1].cumsum()[::-1][1:] / max(counts.sum(), 1)
    return Acceptance(length, interval, by_position.tolist(), len(counts), int(counts.sum()))


def by_context(prompt_lengths: Sequence[int], counts: Counts, lookup_counts: Counts | None) -> list[ByContext]:
    """The bins are the same in every measurement. Empty ones are left out."""
    ends = [max(FIRST_BIN, 1 << (length - 1).bit_length()) for length in prompt_lengths]
    bins: list[ByContext] = []
    for end in sorted(set(ends)):
        own = [number for number, one in enumerate(ends) if one == end]
        ours = acceptance([counts[number] for number in own])
        lookup = acceptance([lookup_counts[number] for number in own]).accept_length if lookup_counts else None
        bins.append(
            {
                "from": 1 if end == FIRST_BIN else end // 2 + 1,
                "to": end,
                "prompts": ours.prompts,
                "accept_length": ours.accept_length,
                "accept_length_interval": ours.accept_length_interval,
                "lookup_accept_length": lookup,
            }
        )
    return bins


def compare(name: str, our_counts: Counts, their_counts: Counts) -> Comparison:
    """Both are of the same prompts, so what makes a prompt easy for both cancels."""
    ours, theirs = _table(our_counts), _table(their_counts)
    difference = _length(ours.sum(0)) - _length(theirs.sum(0))
    decoded = (ours.sum(1) > 0) | (theirs.sum(1) > 0)
    interval = None
    if decoded.sum() >= FEWEST_PROMPTS:
        half = margin(
            np.subtract(_lengths_without_each(ours[decoded]), _lengths_without_each(theirs[decoded])).tolist()
        )
        interval = [difference - half, difference + half]
    return Comparison(
        name,
        _length(theirs.sum(0)),
        difference,
        interval,
        "better" if is_above(interval, 0) else "worse" if is_below(interval, 0) else "unclear",
    )


def margin(without_each: Sequence[float]) -> float:
    """Return half a 95% interval, by the jackknife: from a figure's values with each of its units left out in turn."""
    degrees = len(without_each) - 1
    return float(_student(degrees) * np.std(without_each) * np.sqrt(degrees))


def is_above(interval: Interval, value: float) -> bool:
    """It goes by the two decimals that are shown."""
    return interval is not None and round(interval[0], 2) > value


def is_below(interval: Interval, value: float) -> bool:
    return interval is not None and round(interval[1], 2) < value


@cache
def _student(degrees: int) -> float:
    """NumPy has no quantiles of Student's t, but it can draw from it."""
    return float(np.quantile(np.abs(np.random.default_rng(0).standard_t(degrees, 200_000)), 0.95))


def _table(accepted_counts: Counts) -> Floats:
    counts = np.zeros((len(accepted_counts), max(map(len, accepted_counts), default=1) or 1))
    for row, own in zip(counts, accepted_counts, strict=True):
        row[: len(own)] = own
    return counts


def _length(counts: Floats) -> float:
    return float(1 + counts @ np.arange(len(counts)) / max(counts.sum(), 1))


def _lengths_without_each(counts: Floats) -> list[float]:
    return [_length(rest) for rest in counts.sum(0) - counts]
