"""Join records by their messages.

A log's record ends with the reply that was served for it, and the replies before that are history. A reply belongs to
the record that served it. One that no record served belongs to the first that holds it.

A record's first turns are another record's last ones where it goes on from that one. This holds too where a client
drops its oldest turns.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pipeline.blocks import Bools, Ints
from pipeline.data.conversations.outline import Outline, Turn

Digests = NDArray[np.uint64]
BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse among 64-bit numbers
# An opening is no conversation's own, but a greeting or a worked example, if more than one in this many share it.
COMMON = 20
FORMS_OF_A_QUESTION = 2  # as it was served, perhaps with retrieved text, and as history


@dataclass(frozen=True)
class Membership:
    """A record's place in its conversation."""

    conversation: int
    others_turns: list[int]  # those whose replies belong to other records
    is_repeat: bool  # all of them do


class Conversations:
    def __init__(self, outlines: Iterable[Outline | None], to_answer: bool = False) -> None:
        """Take an outline for each record, or None where it is no chat.

        `to_answer` says that unanswered requests are about to get replies, and so count as served.
        """
        turns, chats, numbers = array("Q"), array("Q"), array("q")
        count = 0
        for outline in outlines:
            numbers.append(-1 if outline is None else count)
            if outline is not None:
                turns.extend(chain.from_iterable(outline.turns))
                chats.extend((len(outline.turns), outline.last_prompt, outline.whole or 0, outline.joined_to or 0))
                count += 1
        self._numbers = numbers
        if count:
            self._join(np.array(turns).reshape(-1, len(Turn._fields)), np.array(chats).reshape(-1, 4), to_answer)

    def __iter__(self) -> Iterator[Membership | None]:
        """Yield one for each record."""
        for chat in self._numbers:
            if chat < 0:
                yield None
            else:
                is_own = self._is_own[self._chats.first[chat] : self._chats.last[chat] + 1]
                yield Membership(int(self._labels[chat]), np.flatnonzero(~is_own).tolist(), not is_own.any())

    def _join(self, turns: Digests, records: Digests, to_answer: bool) -> None:
        prompt, question, request, reply, is_long, is_context = turns.T
        counts, last_prompt, whole, joined_to = records.T
        chats = self._chats = _Chats(counts.astype(np.int64))
        is_answered = whole != 0

        # A long reply is known by its words alone, since clients rewrite questions. A stock phrase is not.
        is_known_alone = (is_long > 0) & (_kinds_among_equal(reply, question) <= FORMS_OF_A_QUESTION)
        exchange = np.where(is_known_alone, reply, _paired(question, reply))
        server = chats.server_of(exchange, exchange, is_answered)
        if to_answer:
            server = np.where(server < 0, chats.server_of(exchange, request, ~is_answered), server)
        latest_served = np.maximum.reduceat(np.where(server < 0, -1, chats.rows), chats.first)
        parent = np.where(latest_served < 0, -1, server[latest_served])

        is_unserved = ~chats.is_last & (chats.rows > latest_served[chats.of_row])
        self._is_own = _is_first(_paired(_paired(prompt, reply), is_context), is_unserved)
        self._is_own[chats.last] = ~is_answered | _is_first(whole, is_answered)

        is_end = ~np.isin(prompt[chats.last], prompt[~chats.is_last]) & ~np.isin(np.arange(len(parent)), parent)
        is_end = _is_first(last_prompt, is_end)
        ends_below = _count_among(prompt, prompt[is_end[chats.of_row]])
        is_common = (ends_below >= COMMON) & (ends_below * COMMON > is_end.sum())
        opening = chats.first + np.add.reduceat(is_common, chats.first, dtype=np.int64)
        labels = np.where(opening > chats.last, last_prompt, prompt[np.minimum(opening, chats.last)])
        parent[(latest_served < opening) | (joined_to != 0)] = -1
        self._labels = np.where(joined_to != 0, joined_to, labels)[_roots(parent)]


class _Chats:
    """All chats' turns, as the rows of one table."""

    def __init__(self, counts: Ints) -> None:
        self.last = np.cumsum(counts) - 1
        self.first = self.last - counts + 1
        self.of_row = np.repeat(np.arange(len(counts)), counts)
        self.rows = np.arange(len(self.of_row))
        self.depth = self.rows - self.first[self.of_row]
        self.is_last = self.rows == self.last[self.of_row]

    def server_of(self, exchange: Digests, as_last: Digests, may_serve: Bools) -> Ints:
        """For each turn of history, find a chat that ends with that turn and all before it, or else -1.

        A run of turns is compared as a polynomial in their digests. Its last turn counts as in `as_last`.
        """
        power = np.uint64(BASE) ** self.depth.astype(np.uint64)
        before = np.cumsum(exchange * power) - exchange * power
        before -= before[self.first][self.of_row]
        heads = before + as_last * power
        whole = heads[self.last]
        tails = (whole[self.of_row] - before) * np.uint64(pow(BASE, -1, 2**64)) ** self.depth.astype(np.uint64)

        offered = np.flatnonzero(may_serve[self.of_row])
        if not len(offered):
            return np.full(len(heads), -1)
        offered = offered[np.lexsort((self.depth[offered], tails[offered]))]  # a whole chat before part of one
        found = offered[np.searchsorted(tails[offered], heads).clip(max=len(offered) - 1)]
        server = self.of_row[found]
        is_served = (tails[found] == heads) & ~self.is_last & (whole[server] != whole[self.of_row])
        return np.where(is_served, server, -1)


def _paired(first: Digests, second: Digests) -> Digests:
    return first * np.uint64(BASE) ^ second


def _is_first(values: Digests, among: Bools) -> Bools:
    """Mark the first of each value among those that are marked."""
    places = np.flatnonzero(among)
    is_first = np.zeros(len(values), bool)
    is_first[places[np.unique(values[places], return_index=True)[1]]] = True
    return is_first


def _count_among(values: Digests, among: Digests) -> Ints:
    ordered = np.sort(among)
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")


def _kinds_among_equal(values: Digests, kinds: Digests) -> Ints:
    """Count the different kinds that each value occurs with."""
    return _count_among(values, values[_is_first(_paired(kinds, values), np.ones(len(values), bool))])


def _roots(parent: Ints) -> Ints:
    above = np.where(parent < 0, np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length()):
        above = above[above]
    return above
