"""Join records by their messages.

A log's record ends with the reply that was served for it, and the replies before that are history. A reply belongs to
the record that served it, and one that no record served to the first that holds it. Clients drop, pin and rewrite parts
of their history, so each turn is looked up by itself.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pipeline.blocks import Bools, Ints
from pipeline.data.conversations.outline import Outline, Turn
from pipeline.data.sampling.shuffling import scrambled

Digests = NDArray[np.uint64]
COMMON = 20  # What this many chats share is no conversation's own, but a greeting or a worked example.
NOBODY = -1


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
        turns, chats = array("Q"), array("Q")
        self._is_chat = bytearray()
        for outline in outlines:
            self._is_chat.append(outline is not None)
            if outline is not None:
                turns.extend(chain.from_iterable(outline.turns))
                chats.extend((len(outline.turns), outline.last_prompt, outline.whole or 0, outline.joined_to or 0))
        self._members = _Chats(turns, chats).members(to_answer) if chats else iter(())

    def __iter__(self) -> Iterator[Membership | None]:
        """Yield one for each record, once."""
        return (next(self._members) if is_chat else None for is_chat in self._is_chat)


class _Chats:
    """A table with a row for each turn of each chat."""

    def __init__(self, turns: Iterable[int], chats: Iterable[int]) -> None:
        columns: Digests = np.asarray(turns).reshape(-1, len(Turn._fields)).T
        self.prompt, self.with_system, self.question, self.request, self.reply = columns[:5]
        self.reasoning, self.is_long, self.is_context = columns[5:]
        counts, self.last_prompt, self.whole, self.joined_to = np.asarray(chats).reshape(-1, 4).T
        self.is_answered = self.whole != 0
        self.chat: Ints = np.repeat(np.arange(len(counts)), counts.astype(np.int64))  # of each row
        self.is_last = np.diff(self.chat, append=len(counts)) > 0
        self.last = np.flatnonzero(self.is_last)  # each chat's row
        self.first = np.append(0, self.last[:-1] + 1)

    def members(self, to_answer: bool) -> Iterator[Membership]:
        server = self._servers(to_answer)
        is_end = self._ends(server)
        # A chat goes on from the one that served its latest turn, unless that turn is everybody's.
        is_link = (server != NOBODY) & (_count_among(server, server[is_end[self.chat]]) < COMMON)
        latest = np.maximum.reduceat(np.where(is_link, np.arange(len(server)), NOBODY), self.first)
        parent = np.where(latest == NOBODY, NOBODY, server[latest])

        is_parents = np.isin(_paired(parent[self.chat], self.reply), _paired(self.chat, self.reply))
        is_unserved = ~self.is_last & (server == NOBODY) & ~is_parents
        is_own = _is_first(_paired(self.prompt, self.reply, self.reasoning, self.is_context), is_unserved)
        is_own[self.last] = ~self.is_answered | _is_first(self.whole, self.is_answered)

        is_named = self.joined_to != 0
        labels = np.where(is_named, self.joined_to, self._openings(is_end))[_roots(np.where(is_named, NOBODY, parent))]
        for label, own in zip(labels.tolist(), map(slice, self.first, self.last + 1), strict=True):
            yield Membership(label, np.flatnonzero(~is_own[own]).tolist(), not is_own[own].any())

    def _servers(self, to_answer: bool) -> Ints:
        """For each turn of history, find the chat that ends with it. The surest way to know a turn comes first."""
        answered = self.last[self.is_answered]
        served_replies = self.reply[answered][_is_first(_paired(self.prompt, self.reply)[answered])]
        is_telling = (self.is_long > 0) & (_count_among(self.reply, served_replies) == 1)
        follows_telling = np.roll(is_telling & ~self.is_last, 1)
        exchange = _paired(self.question, self.reply)
        ways = [
            (_paired(self.prompt, self.reply), answered),
            (self.reply, answered[is_telling[answered]]),
            (_paired(np.roll(self.reply, 1), self.reply), answered[follows_telling[answered]]),
            *self._with_the_reply_before(exchange, answered),
        ]
        if to_answer:
            unanswered = self.last[~self.is_answered]
            ways += [(self.prompt, unanswered), *self._with_the_reply_before(self.request, unanswered)]
        server = np.full(len(self.chat), NOBODY)
        for keys, ends in ways:
            # History may lack the reasoning. If it has other reasoning, it is another reply.
            offered = np.concatenate([_paired(keys[ends], self.reasoning[ends]), _paired(keys[ends], np.uint64(0))])
            found = _look_up(_paired(keys, self.reasoning), offered, np.tile(self.chat[ends], 2))
            is_another = self.prompt[self.last[found]] != self.prompt[self.last[self.chat]]
            server = np.where((server == NOBODY) & is_another & ~self.is_last, found, server)
        return server

    def _with_the_reply_before(self, keys: Digests, ends: Ints) -> list[tuple[Digests, Ints]]:
        """Return ways to know a turn by `keys` and the reply before it, if any. Short texts alone recur by chance."""
        is_first = np.roll(self.is_last, 1)
        in_pairs = _paired(np.roll(self.reply, 1), keys)
        return [(in_pairs, ends[~is_first[ends]]), (np.where(is_first | self.is_last, keys, in_pairs), ends)]

    def _ends(self, server: Ints) -> Bools:
        """Mark one chat for each different prompt that no other chat goes on from."""
        is_gone_on = np.isin(self.prompt[self.last], self.prompt[~self.is_last])
        is_gone_on[server[server != NOBODY]] = True
        return _is_first(self.last_prompt, ~is_gone_on)

    def _openings(self, is_end: Bools) -> Digests:
        """Know each chat by the prompt of its first turn that is not common.

        The system message counts only where many have that prompt, as when it holds a document to ask about.
        """
        systems = _count_among(self.prompt, self.prompt[_is_first(self.with_system, is_end[self.chat])])
        prompt = np.where(systems < COMMON, self.prompt, self.with_system)
        turn = _paired(prompt, self.reply)
        is_common = (_count_among(turn, turn[is_end[self.chat]]) >= COMMON) & ~self.is_last
        return prompt[self.first + np.add.reduceat(is_common, self.first, dtype=np.int64)]


def _paired(*columns: NDArray[np.integer] | np.uint64) -> Digests:
    """Make one digest of several."""
    digests = np.zeros(1, np.uint64)
    for column in columns:
        digests = scrambled(digests ^ column.astype(np.uint64))
    return digests


def _is_first(values: Digests, among: Bools | None = None) -> Bools:
    """Mark the first of each value, among those that are marked."""
    places = np.arange(len(values)) if among is None else np.flatnonzero(among)
    is_first = np.zeros(len(values), bool)
    is_first[places[np.unique(values[places], return_index=True)[1]]] = True
    return is_first


def _count_among(values: NDArray[np.integer], among: NDArray[np.integer]) -> Ints:
    ordered = np.sort(among)
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")


def _look_up(wanted: Digests, keys: Digests, values: Ints) -> Ints:
    """Return the first value of each wanted key, or NOBODY."""
    order = np.argsort(keys, kind="stable")
    places = np.searchsorted(keys[order], wanted)
    is_found = np.append(keys[order], np.uint64(0))[places] == wanted
    return np.where(is_found, np.append(values[order], NOBODY)[places], NOBODY)


def _roots(parent: Ints) -> Ints:
    above = np.where(parent == NOBODY, np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length()):
        above = above[above]
    return above
