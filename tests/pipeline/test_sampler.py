from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.blocks import MicroBatch
from pipeline.data.sampling import sampler
from pipeline.data.sampling.feeds import deal, pack
from pipeline.data.sampling.replies import Replies
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions
from pipeline.data.sampling.shuffling import shuffled
from tests import tiny


class Numbered:
    """Sample n is made of the token `first + n`, and is supervised from 3 on except at 6."""

    def __init__(self, first=0):
        self.first = first
        self.reads = 0

    def __getitem__(self, number):
        self.reads += 1
        length = 10 + number % 7
        return np.full(length, self.first + number), (np.arange(length) >= 3) & (np.arange(length) != 6)


def part_of(samples, used, weight):
    return Part(samples, Replies.whole(used, 10 + used % 7), weight)


def batches(plan, step):
    return [feed.batch for feed in plan.feeds(step)]


def plan(*parts, seed=0):
    return Sampler(parts, SamplerOptions(seed, batch_size=4, anchors=3, proposals=3, max_tokens=30, max_blocks=7))


def drawn(plan, steps):
    return [int(sample[0]) for step in steps for batch in batches(plan, step) for sample in batch.samples()]


def test_epochs_run_on_without_losing_the_remainder():
    ten = plan(part_of(Numbered(), np.arange(10), 1))
    assert Counter(drawn(ten, range(5))) == dict.fromkeys(range(10), 2)
    assert len(set(drawn(ten, range(2)))) == 8


def test_a_step_depends_on_the_seed_and_its_number_alone():
    part = part_of(Numbered(), np.arange(50), 1)
    walked = plan(part)
    drawn(walked, range(40))
    for ours, theirs in zip(batches(walked, 17), batches(plan(part), 17), strict=True):
        assert all(np.array_equal(a, b) for a, b in zip(vars(ours).values(), vars(theirs).values(), strict=True))
    assert drawn(plan(part, seed=1), [17]) != drawn(walked, [17])
    assert shuffled(8, 1, 2).tolist() == [1, 3, 7, 2, 6, 4, 5, 0]  # checkpoints depend on this order


def test_anchors_are_supervised_with_their_successor_and_change_by_epoch():
    one = plan(part_of(Numbered(), np.array([2]), 1))
    seen = Counter()
    for batch in (batch for step in range(50) for batch in batches(one, step)):
        assert (np.diff(batch.anchors) > 0).all()
        seen.update(zip(batch.positions[batch.anchors].tolist(), batch.valid_counts.tolist(), strict=True))
    assert set(seen) == {(3, 2), (4, 1), (7, 3), (8, 3), (9, 2), (10, 1)}
    assert min(seen.values()) > 70


def test_a_mixture_follows_its_weights_and_uses_every_sample():
    mixed = plan(part_of(Numbered(), np.arange(90), 1), part_of(Numbered(1000), np.arange(10), 3))
    counts = Counter(drawn(mixed, range(100)))
    assert sum(count for token, count in counts.items() if token >= 1000) == 300
    assert len(counts) == 100


def test_a_step_reads_only_its_own_samples():
    samples = Numbered()
    plan(part_of(samples, np.arange(500_000), 1)).feeds(10**9)
    assert samples.reads == 4


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    shapes=st.lists(st.tuples(st.integers(2, 60), st.integers(1, 12)), min_size=1, max_size=20),
    max_tokens=st.integers(1, 150),
    max_blocks=st.integers(1, 40),
    ranks=st.integers(1, 5),
)
def test_packing_keeps_every_sample_whole_and_respects_the_caps(shapes, max_tokens, max_blocks, ranks):
    samples = [
        tiny.whole_batch([n] * length, range(length - 1)[-blocks:], 3) for n, (length, blocks) in enumerate(shapes)
    ]
    rows = [MicroBatch.join([samples[index] for index in group]) for group in pack(samples, max_tokens, max_blocks)]

    def blocks(rows):
        return sorted(
            block
            for batch in rows
            for block in zip(
                batch.input_ids[batch.anchors], batch.positions[batch.anchors], batch.valid_counts, strict=True
            )
        )

    assert sorted(s.tolist() for batch in rows for s in batch.samples()) == sorted(
        s.input_ids.tolist() for s in samples
    )
    assert blocks(rows) == blocks(samples)
    for batch in rows:
        assert len(batch.samples()) == 1 or (len(batch.input_ids) <= max_tokens and len(batch.anchors) <= max_blocks)
    assert set(deal(rows, ranks)) == set(range(min(ranks, len(rows))))


def sessions_of(turns, first=0, weight=1):
    """Token t of session n is `first + 1000 * n + t`. Each turn has 10 tokens, of which the last 4 are its reply."""
    samples = [
        (first + 1000 * n + np.arange(10 * count), np.arange(10 * count) % 10 > 5) for n, count in enumerate(turns)
    ]
    sessions = np.repeat(np.arange(len(turns)), turns)
    stops = np.concatenate([10 * np.arange(1, count + 1) for count in turns])
    return Part(samples, Replies(sessions, stops - 4, stops, sessions), weight)


def in_lots(monkeypatch, *parts, max_tokens=30, reach=None):
    monkeypatch.setattr(sampler, "LOT_ROWS_A_SAMPLE", 50)
    return Sampler(
        parts, SamplerOptions(0, 4, anchors=2, proposals=3, max_tokens=max_tokens, max_blocks=7, reach=reach)
    )


@pytest.mark.parametrize("reach", [None, 0, 3, 8])
def test_a_reply_finds_its_own_rows_in_its_session_and_lots_follow_one_another(reach, monkeypatch):
    parts = (sessions_of([5, 1, 3, 14, 2, 1, 6] * 2), sessions_of([4] * 4, first=10**6, weight=2))
    feeds = [feed for step in range(60) for feed in in_lots(monkeypatch, *parts, reach=reach).feeds(step)]
    for feed in feeds:
        captures = [np.concatenate([crop.input_ids[crop.positions()] for crop in feed.bundles[n]]) for n in feed.needed]
        rows = np.concatenate([captures[place][own] for place, own in feed.pieces()])
        assert rows.tolist() == feed.batch.input_ids.tolist()
        assert (rows % 1000).tolist() == feed.batch.positions.tolist()
        crops = [crop for bundle in feed.bundles for crop in bundle]
        assert feed.lot is None or len(crops) == 1 or sum(crop.rows for crop in crops) <= 100
    for source in (0, 1):
        lots = [feed.lot for feed in feeds if feed.lot and feed.lot.source == source]
        assert lots == sorted(lots)
        assert len(set(lots)) > 3


def test_sessions_are_interleaved_and_each_reply_has_its_anchors_once_an_epoch_whatever_the_caps(monkeypatch):
    def anchors(max_tokens):
        plan = in_lots(monkeypatch, sessions_of([5] * 12), max_tokens=max_tokens)
        steps = (MicroBatch.join(batches(plan, step)) for step in range(15))
        return [sorted(step.input_ids[step.anchors].tolist()) for step in steps]

    steps = anchors(30)
    assert steps == anchors(1000)
    assert Counter(token // 10 for step in steps for token in step) == {
        100 * n + t: 2 for n in range(12) for t in range(5)
    }
    assert np.mean([len({token // 1000 for token in step}) for step in steps]) > 2.5
