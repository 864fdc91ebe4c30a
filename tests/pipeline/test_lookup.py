"""Lookup's replay, and the intervals of accepted lengths."""

import numpy as np
import pytest

from pipeline.decoding.lookup import LONGEST, SHORTEST, replay_lookup
from pipeline.decoding.statistics import acceptance, by_context, compare, margin


def by_search(prompt, answer, proposals):
    """Lookup as it is defined, with no index."""
    counts = [0] * (proposals + 1)
    written = 1
    while written < len(answer):
        text = prompt + answer[:written]
        sizes = range(LONGEST, SHORTEST - 1, -1)
        ends = [end for size in sizes for end in range(size, len(text)) if text[end - size : end] == text[-size:]]
        block = text[ends[0] : ends[0] + proposals] if ends else []
        accepted = max(n for n in range(len(block) + 1) if block[:n] == answer[written : written + n])
        counts[accepted] += 1
        written += accepted + 1
    return counts


def test_the_replay_equals_a_plain_search():
    random = np.random.default_rng(0)
    for _ in range(300):
        prompt, answer = (random.integers(0, 4, random.integers(1, 30)).tolist() for _ in range(2))
        proposals = int(random.integers(1, 8))
        assert replay_lookup(prompt, answer, proposals) == by_search(prompt, answer, proposals)


def test_an_answer_that_copies_is_accepted_whole_and_a_new_one_never():
    prompt = list(range(30))
    assert replay_lookup(prompt, prompt[:21], 3) == [0, 0, 0, 5]
    assert replay_lookup(prompt, list(range(100, 121)), 3) == [20, 0, 0, 0]


def test_the_margin_of_a_mean_is_students():
    values = np.array([1.0, 2, 4, 7])
    without_each = (values.sum() - values) / 3
    assert margin(without_each.tolist()) == pytest.approx(3.182 * values.std(ddof=1) / 2, rel=0.01)


def test_accepted_length_and_positions_and_two_prompts_are_too_few_for_an_interval():
    figures = acceptance([[2, 1, 1], [3, 1], []])
    assert (figures.accept_length, figures.rounds, figures.prompts) == (1.5, 8, 3)
    assert figures.acceptance_by_position == [3 / 8, 1 / 8]
    assert figures.accept_length_interval is None
    few = compare("lookup", [[0, 9], [0, 9]], [[9], [9]])
    assert (few.difference, few.difference_interval, few.verdict) == (1, None, "unclear")


def test_an_interval_holds_only_lengths_that_can_be():
    assert acceptance([[9, 0, 0], [0, 0, 9], [0, 0, 9]]).accept_length_interval == [1, 3]


@pytest.mark.parametrize("prompts", [4, 32])
def test_the_interval_holds_the_true_length(prompts):
    random = np.random.default_rng(0)
    held = 0
    for _ in range(400):
        accepted = random.binomial(40, random.uniform(0.3, 0.7, prompts))
        low, high = acceptance([[40 - count, count] for count in accepted]).accept_length_interval
        held += low < 1.5 < high
    assert 0.91 <= held / 400 <= 0.98


def test_prompts_are_binned_by_their_lengths():
    bins = by_context([131072, 256, 257, 1], [[1, 0], [0, 1], [1, 1], [0, 3]], [[0, 1], [1, 0], [1, 0], [1, 0]])
    keys = ("from", "to", "prompts", "accept_length", "lookup_accept_length")
    found = [tuple(one[key] for key in keys) for one in bins]
    assert found == [(1, 256, 2, 2, 1), (257, 512, 1, 1.5, 1), (65537, 131072, 1, 1, 2)]


def test_a_small_difference_shows_because_it_is_paired():
    easy = np.random.default_rng(0).integers(10, 90, 12).tolist()
    ours, theirs = ([[100 - count - more, count + more] for count in easy] for more in (4, 0))
    assert acceptance(ours).accept_length_interval[0] < acceptance(theirs).accept_length
    assert [compare("x", *pair).verdict for pair in ((ours, theirs), (theirs, ours), (ours, ours))] == [
        *("better", "worse", "unclear")
    ]
    assert compare("x", ours, theirs).difference == pytest.approx(0.04)
