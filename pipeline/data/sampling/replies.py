"""What a step draws: a chat's replies one by one, and any other sample whole.

Replies whose tokens begin one and the same sample are a session. The target reads that sample once for them all.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.blocks import Bools, Ints
from pipeline.data.prepared import Prepared


@dataclass(frozen=True)
class Replies:
    """A source's, with an entry for each."""

    samples: Ints  # the sample that it is in
    firsts: Ints  # no token before this one is trained on
    stops: Ints  # the sample is cut here
    sessions: Ints  # the longest sample that begins with its tokens

    @classmethod
    def whole(cls, samples: Ints, lengths: Ints) -> "Replies":
        return cls(samples, np.zeros_like(samples), lengths, samples)

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def is_shared(self) -> Bools:
        """Whether its session has other replies."""
        return np.bincount(self.sessions)[self.sessions] > 1

    @cached_property
    def by_session(self) -> tuple[Ints, Ints]:
        """Those that share a session, by session and then by place, and the bounds of each session among them."""
        shared = np.flatnonzero(self.is_shared)
        shared = shared[np.lexsort((self.stops[shared], self.sessions[shared]))]
        return shared, np.append(np.flatnonzero(np.diff(self.sessions[shared], prepend=-1)), len(shared))

    def rows(self, reach: int | None) -> Ints:
        """Return the rows of states that each needs, at most."""
        return self.stops - (0 if reach is None else np.maximum(self.firsts - reach, 0))

    def session_rows(self, reach: int | None) -> Ints:
        """Return the same for each session of `by_session`."""
        shared, bounds = self.by_session
        added = np.diff(self.stops[shared], prepend=0)
        added[bounds[:-1]] = self.stops[shared[bounds[:-1]]]
        return np.add.reduceat(np.minimum(self.rows(reach)[shared], added), bounds[:-1])


def replies_in(prepared: Prepared, used: Ints, by_reply: bool) -> Replies:
    """Without `by_reply`, a chat's sample is drawn whole too."""
    is_chat = (prepared.conversations != 0) & by_reply
    samples, firsts, stops = prepared.supervised_spans()
    has_anchors = np.isin(samples, used) & (stops - firsts > 1)
    samples, firsts, stops = samples[has_anchors], firsts[has_anchors], stops[has_anchors]
    stops = np.where(is_chat[samples], stops, prepared.lengths()[samples])
    is_drawn = is_chat[samples] | (np.diff(samples, prepend=-1) > 0)
    samples, firsts, stops = samples[is_drawn], firsts[is_drawn], stops[is_drawn]
    return Replies(samples, firsts, stops, _sessions(prepared, used[is_chat[used]])[samples])


def _sessions(prepared: Prepared, chats: Ints) -> Ints:
    """For each sample, find the longest of its conversation that begins with its tokens."""
    sessions = np.arange(len(prepared))
    chats = chats[np.argsort(prepared.conversations[chats], kind="stable")]
    _, starts, counts = np.unique(prepared.conversations[chats], return_index=True, return_counts=True)
    for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True):
        # In sorted order, whatever begins with a text comes straight after it.
        texts = sorted((prepared.token_bytes(number), number) for number in chats[start : start + count].tolist())
        for (text, number), (following, other) in zip(texts[-2::-1], texts[::-1], strict=False):
            if following.startswith(text):
                sessions[number] = sessions[other]
    return sessions
