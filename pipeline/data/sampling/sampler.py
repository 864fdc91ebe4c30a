"""Which replies, anchors and micro-batches make up each step.

A step is a pure function of the seed, its number and the data. So the state to resume from is one integer, any
micro-batch can be captured again, and the number of ranks changes only who trains on which.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.blocks import Bools, Crop, Ints, MicroBatch
from pipeline.data.sampling.feeds import Bundle, Excerpt, Feed, Lot, pack
from pipeline.data.sampling.replies import Replies
from pipeline.data.sampling.shuffling import shuffled

ORDER, MIXTURE, ANCHORS, SESSIONS = range(4)  # separate random streams
# These decide the order of the replies, so a run could not be resumed after a change to them.
LOT_ROWS_A_SAMPLE = 8192
MOST_LOT_ROWS = 2**17
NO_LOT = -1


class Samples(Protocol):
    def __getitem__(self, number: int) -> tuple[Ints, Bools]: ...


@dataclass(frozen=True)
class Part:
    """One source of a mixture."""

    samples: Samples
    replies: Replies  # those that are not held out
    weight: float


@dataclass(frozen=True)
class SamplerOptions:
    seed: int
    batch_size: int  # replies a step
    anchors: int  # blocks a reply, at most
    proposals: int
    max_tokens: int  # rows in a micro-batch
    max_blocks: int
    reach: int | None = None  # see `Crop.around`


def lot_rows(batch_size: int) -> int:
    """Return the rows of states that the sessions being drawn from may have together. Larger batches get more."""
    return min(LOT_ROWS_A_SAMPLE * batch_size, MOST_LOT_ROWS)


class _Epoch(NamedTuple):
    """One pass over a source."""

    order: Ints  # of its replies
    lot_of: Ints  # for each reply
    lots: list[Ints]  # the sessions of each, as `Replies.by_session` counts them


class _Drawn(NamedTuple):
    batch: MicroBatch
    crop: Crop
    session: int


class _Bundled(NamedTuple):
    bundles: list[Bundle]
    places: dict[int, Excerpt]  # of each session


class Sampler:
    """Epochs follow one another without a gap: a step that reaches the end of one goes on into the next."""

    def __init__(self, parts: Sequence[Part], options: SamplerOptions) -> None:
        self.options = options
        self._parts = parts
        self.epoch_samples = sum(len(part.replies) for part in parts)
        weights = np.array([part.weight for part in parts])
        self._quotas = np.maximum(1, np.round(weights / weights.sum() * self.epoch_samples)).astype(np.int64)
        self._ends = np.cumsum(self._quotas)
        self._has_sessions = [bool(part.replies.is_shared.any()) for part in parts]
        self._turns = lru_cache(2)(self._turns_in)
        self._epoch = lru_cache(2 * len(parts))(self._plan_epoch)
        self._bundled = lru_cache(2 * len(parts))(self._bundle)

    def feeds(self, step: int) -> list[Feed]:
        """Return the micro-batches of the 0-based `step`: lot by lot, and in each the heaviest first."""
        first = step * self.options.batch_size
        by_lot: dict[Lot | None, list[_Drawn]] = defaultdict(list)
        for draw in range(first, first + self.options.batch_size):
            lot, drawn = self._draw(draw)
            by_lot[lot].append(drawn)
        return [feed for lot, drawn in by_lot.items() for feed in self._packed(lot, drawn)]

    def most_samples(self) -> int:
        """Return how many samples the fullest capture of the first step holds."""
        return max(len(bundle) for feed in self.feeds(0) for bundle in feed.bundles)

    def _draw(self, draw: int) -> tuple[Lot | None, _Drawn]:
        epoch, place = divmod(draw, int(self._ends[-1]))
        # The epoch says which source this draw is from. The source runs through epochs of its own.
        turn = self._turns(epoch)[place]
        source = int(np.searchsorted(self._ends, turn, "right"))
        quota = self._quotas[source]
        own_turn = int(epoch * quota + turn - (self._ends[source] - quota))
        own_epoch, own_place = divmod(own_turn, len(self._parts[source].replies))
        planned = self._epoch(source, own_epoch)
        reply = planned.order[own_place]
        lot = int(planned.lot_of[reply])
        return None if lot == NO_LOT else Lot(source, own_epoch, lot), self._with_anchors(source, own_epoch, reply)

    def _turns_in(self, epoch: int) -> Ints:
        """Shuffle the sources' turns. One with sessions takes its own in order, so that its lots stay apart."""
        turns = shuffled(int(self._ends[-1]), self.options.seed, MIXTURE, epoch)
        for source in np.flatnonzero(self._has_sessions):
            first, stop = self._ends[source] - self._quotas[source], self._ends[source]
            turns[(first <= turns) & (turns < stop)] = np.arange(first, stop)
        return turns

    def _plan_epoch(self, source: int, epoch: int) -> _Epoch:
        """Shuffle the replies. Then those of sessions change places with each other, so that they come lot by lot."""
        options = self.options
        replies = self._parts[source].replies
        order = shuffled(len(replies), options.seed, ORDER, source, epoch)
        lot_of = np.full(len(replies), NO_LOT)
        if not self._has_sessions[source]:
            return _Epoch(order, lot_of, [])
        shared, bounds = replies.by_session
        sessions = shuffled(len(bounds) - 1, options.seed, SESSIONS, source, epoch)
        most = lot_rows(options.batch_size) // sum(self._has_sessions)
        lots = [sessions[own] for own in _runs(replies.session_rows(options.reach)[sessions], most)]
        lot_of_session = np.repeat(np.arange(len(lots)), list(map(len, lots)))[np.argsort(sessions)]
        lot_of[shared] = np.repeat(lot_of_session, np.diff(bounds))
        places = np.flatnonzero(replies.is_shared[order])
        order[places] = order[places][np.argsort(lot_of[order[places]], kind="stable")]
        return _Epoch(order, lot_of, lots)

    def _with_anchors(self, source: int, epoch: int, reply: int) -> _Drawn:
        options = self.options
        replies = self._parts[source].replies
        number = int(replies.samples[reply])
        input_ids, supervised = self._parts[source].samples[number]
        input_ids, supervised = input_ids[: replies.stops[reply]], supervised[: replies.stops[reply]]
        candidates = np.flatnonzero(supervised[:-1] & supervised[1:])
        candidates = candidates[shuffled(len(candidates), options.seed, ANCHORS, source, epoch, number)]
        anchors = np.sort(candidates[candidates >= replies.firsts[reply]][: options.anchors])
        supervised = supervised & (np.arange(len(supervised)) >= replies.firsts[reply])
        crop = Crop.around(input_ids, supervised, options.reach)
        batch = MicroBatch.of_sample(input_ids, supervised, anchors, options.proposals).cropped(crop)
        return _Drawn(batch, crop, int(replies.sessions[reply]))

    def _packed(self, lot: Lot | None, drawn: list[_Drawn]) -> Iterator[Feed]:
        for group in pack([one.batch for one in drawn], self.options.max_tokens, self.options.max_blocks):
            own = [drawn[index] for index in group]
            batch = MicroBatch.join([one.batch for one in own])
            if lot is None:
                yield Feed.alone(batch, [one.crop for one in own])
            else:
                bundled = self._bundled(lot)
                tokens = sum(len(one.crop.input_ids) for one in own)
                yield Feed(batch, tokens, bundled.bundles, [_excerpt(one, bundled) for one in own], lot)

    def _bundle(self, lot: Lot) -> _Bundled:
        """Crop a lot's sessions, and share them out among captures of about a micro-batch's size."""
        part = self._parts[lot.source]
        replies = part.replies
        shared, bounds = replies.by_session
        crops = []
        for session in self._epoch(lot.source, lot.epoch).lots[lot.number]:
            own = shared[bounds[session] : bounds[session + 1]]
            number = int(replies.sessions[own[0]])
            input_ids = part.samples[number][0][: replies.stops[own].max()]
            supervised = np.zeros(len(input_ids), bool)
            for reply in own:
                supervised[replies.firsts[reply] : replies.stops[reply]] = True
            crops.append((number, Crop.around(input_ids, supervised, self.options.reach)))
        bundled = _Bundled([], {})
        for run in _runs(np.array([crop.rows for _, crop in crops]), self.options.max_tokens):
            first = 0
            for place, (number, crop) in enumerate(crops[run]):
                bundled.places[number] = Excerpt(len(bundled.bundles), place, slice(first, first + crop.rows))
                first += crop.rows
            bundled.bundles.append([crop for _, crop in crops[run]])
        return bundled


def _excerpt(drawn: _Drawn, bundled: _Bundled) -> Excerpt:
    """A reply's rows are one span, and so lie together among its session's."""
    bundle, crop, rows = bundled.places[drawn.session]
    first = rows.start + int(np.searchsorted(bundled.bundles[bundle][crop].positions(), drawn.batch.positions[0]))
    return Excerpt(bundle, crop, slice(first, first + drawn.crop.rows))


def _runs(sizes: Ints, most: int) -> list[slice]:
    """Cut the items into runs of neighbours. Only an item on its own may be larger than `most`."""
    ends = np.cumsum(sizes)
    bounds = [0]
    while (first := bounds[-1]) < len(sizes):
        bounds.append(max(first + 1, int(np.searchsorted(ends, ends[first] - sizes[first] + most, "right"))))
    return [slice(*pair) for pair in pairwise(bounds)]
