"""Accepted length, and what goes with it, from the rounds of many generations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.serving.figures import Acceptance

RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    """The accepted lengths of one step's weights on the held-out prompts."""

    step: int
    expected_greedy: float
    expected_sampled: float
    accept_length: float


def acceptance(accepted_counts: Sequence[Sequence[float]]) -> Acceptance:
    """Summarise the rounds. Entry [i][n] counts the rounds of prompt i that accepted n proposals.

    Rounds of one prompt are not independent, so the 95% interval resamples whole prompts.
    """
    counts = np.zeros((len(accepted_counts), max(map(len, accepted_counts), default=1) or 1))
    for row, own in zip(counts, accepted_counts, strict=True):
        row[: len(own)] = own
    rounds = counts.sum(1)
    accepted = counts @ np.arange(counts.shape[1])
    accepted = accepted[rounds > 0]
    rounds = rounds[rounds > 0]
    interval = None
    if len(rounds) > 1:
        random = np.random.default_rng(0)
        draws = (random.integers(0, len(rounds), len(rounds)) for _ in range(RESAMPLES))
        lengths = [1 + accepted[draw].sum() / rounds[draw].sum() for draw in draws]
        interval = np.percentile(lengths, [2.5, 97.5]).tolist()
    total = max(rounds.sum(), 1)
    by_position = counts.sum(0)[::-1].cumsum()[::-1][1:] / total
    return Acceptance(float(1 + accepted.sum() / total), interval, by_position.tolist(), len(counts), int(rounds.sum()))
