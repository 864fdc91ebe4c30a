"""How much data a plan is for, and what a limit on its records or their length leaves of it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, Protocol

import numpy as np

from jobs.config.schema import DataSettings
from pipeline.blocks import Ints
from pipeline.data.chat.answering import SHORTEST_ANSWER

ASSUMED_PROMPTS = 200_000
ASSUMED_PROMPT_TOKENS = 200
USUAL_ANSWER = 800  # tokens
KEPT_SHARES = (1, 0.999, 0.99, 0.95, 0.9, 0.75, 0.5)  # of the prompts, for which a plan tries to make room
FAULTY = -1
Basis = Literal["assumed", "characters", "tokenizer"]


@dataclass(frozen=True)
class Turns:
    """A load's replies, each of which trains as a sample. Tokens are means over them."""

    count: int
    prompt_tokens: float  # before one, that the target does not write
    earlier_answers: float = 0  # before one, that it does
    chats: int = 0  # records with several turns, which may come to be sessions
    most: int = 1  # in a record


@dataclass(frozen=True)
class Kept:
    """Those of a load's replies that are logged already, and not written again."""

    share: float = 0
    tokens: float = 0  # the mean
    longest: int = 0
    repeated_tokens: float = 0  # of a record's history, which the record before it in a log holds too


@dataclass(frozen=True)
class Load:
    """The records that a job answers. Tokens are means over them."""

    records: int  # that are read
    samples: int
    answers: float  # in each
    prompt_tokens: float  # all that the target does not write
    attended_tokens: float  # how many come before a prompt's token
    longest_prompt: int
    turns: Turns
    too_long: int = 0  # records that are left out for their length
    past_limit: int = 0  # and by data.limit
    excess: str | None = None  # which source loses more than data.max_skipped allows
    kept: Kept = Kept()


class Workload(Protocol):
    basis: Basis
    answer_tokens: float | None  # the mean, where the data holds answers as tokens
    keeps_history: bool  # whether the template leaves earlier turns as they are, so that a chat is computed once

    @property
    def records(self) -> int:
        """Those of the largest source, as data.limit counts them."""

    def load(self, data: DataSettings, longest: int) -> Load: ...

    def cut_short(self, data: DataSettings, longest: int, answer_tokens: float) -> int:
        """Count the records that are answered, but have no room for a usual answer at each of their turns."""

    def prompt_lengths(self, longest: int, answer_tokens: float) -> list[int]:
        """Return the tokens before the last answer, of the longest prompt that can be answered and of shorter ones."""


@dataclass
class AssumedWorkload:
    records: int = ASSUMED_PROMPTS
    basis: Basis = "assumed"
    answer_tokens: float | None = None
    keeps_history: bool = True

    def load(self, data: DataSettings, longest: int) -> Load:
        tokens = min(ASSUMED_PROMPT_TOKENS, longest // 2)
        count = min(data.limit or self.records, self.records)
        return Load(count, count, 1, tokens, tokens / 2, tokens, Turns(count, tokens))

    def cut_short(self, data: DataSettings, longest: int, answer_tokens: float) -> int:
        return 0

    def prompt_lengths(self, longest: int, answer_tokens: float) -> list[int]:
        return [5 * ASSUMED_PROMPT_TOKENS]


@dataclass(frozen=True)
class Lengths:
    """A source, with an entry for each record."""

    name: str
    first: Ints  # the tokens of the first prompt to answer. FAULTY, or 0 for a record that a sound log has no use for.
    whole: Ints  # all that the target does not write
    answers: Ints  # that it has to write, or that are kept
    turns: Ints  # with those that are history
    kept: Ints  # the answers that are logged already
    kept_tokens: Ints  # of them all
    longest_kept: Ints
    repeated: Ints  # the tokens up to the last kept reply that belongs to another record

    @property
    def columns(self) -> list[Ints]:
        return [getattr(self, one.name) for one in fields(self)[1:]]

    def are_answered(self, longest: int) -> np.ndarray:
        return (self.answers > 0) & (self.first + SHORTEST_ANSWER <= longest)

    def up_to(self, limit: int | None) -> "Lengths":
        return Lengths(self.name, *(column[:limit] for column in self.columns))

    def excess(self, longest: int, max_skipped: float) -> str | None:
        records = np.count_nonzero(self.first)
        too_long = np.count_nonzero(self.first + SHORTEST_ANSWER > longest)
        faulty = np.count_nonzero(self.first == FAULTY)
        if too_long + faulty <= max_skipped * records and too_long + faulty < records:
            return None
        others = f", and {faulty:,} have other faults" if faulty else ""
        return (
            f"{too_long:,} of the {records:,} records of {self.name} have prompts that leave no room to answer "
            f"within {longest:,} tokens{others}."
        )


@dataclass
class CountedWorkload:
    sources: list[Lengths]
    basis: Basis
    answer_tokens: float | None
    keeps_history: bool
    _loads: dict[tuple[int | None, float, int], Load] = field(default_factory=dict)

    @property
    def records(self) -> int:
        return max(len(source.first) for source in self.sources)

    def load(self, data: DataSettings, longest: int) -> Load:
        key = (data.limit, data.max_skipped, longest)
        if key not in self._loads:
            self._loads[key] = self._load(data, longest)
        return self._loads[key]

    def cut_short(self, data: DataSettings, longest: int, answer_tokens: float) -> int:
        every = _joined([source.up_to(data.limit) for source in self.sources])
        tokens = every.whole + every.kept_tokens + (every.answers - every.kept) * answer_tokens
        return int(np.sum(every.are_answered(longest) & (tokens > longest)))

    def prompt_lengths(self, longest: int, answer_tokens: float) -> list[int]:
        every = self._joined
        earlier = every.kept_tokens + np.maximum(every.answers - every.kept - 1, 0) * answer_tokens
        tokens = (every.whole + earlier)[every.are_answered(longest)]
        return (
            np.quantile(tokens, KEPT_SHARES, method="inverted_cdf").astype(int).tolist() if len(tokens) else [longest]
        )

    @cached_property
    def _joined(self) -> Lengths:
        return _joined(self.sources)

    def _load(self, data: DataSettings, longest: int) -> Load:
        sources = [source.up_to(data.limit) for source in self.sources]
        every = _joined(sources)
        kept = every.are_answered(longest)
        tokens = np.minimum(every.whole[kept], longest).astype(float)
        count = max(1, len(tokens))
        answers = every.answers[kept]
        replies = max(1, int(answers.sum()))
        logged = int(every.kept[kept].sum())
        return Load(
            records=len(every.first),
            samples=len(tokens),
            answers=max(1.0, replies / count),
            prompt_tokens=float(tokens.sum() / count),
            attended_tokens=float((tokens**2).sum() / max(1, 2 * tokens.sum())),
            longest_prompt=int(every.first.max()),
            turns=Turns(
                count=replies,
                prompt_tokens=float(answers @ (every.first[kept] + tokens) / 2 / replies),
                earlier_answers=float(answers @ (answers - 1) / 2 / replies),
                chats=int(np.sum(every.turns[kept] > 1)),
                most=int(every.turns[kept].max(initial=1)),
            ),
            too_long=int((every.answers > 0).sum()) - len(tokens),
            past_limit=len(self._joined.first) - len(every.first),
            excess=next(filter(None, (source.excess(longest, data.max_skipped) for source in sources)), None),
            kept=Kept(
                share=logged / replies,
                tokens=float(every.kept_tokens[kept].sum() / max(1, logged)),
                longest=int(every.longest_kept[kept].max(initial=0)),
                repeated_tokens=float(every.repeated[kept].sum() / count),
            ),
        )


def _joined(sources: list[Lengths]) -> Lengths:
    columns = zip(*(source.columns for source in sources), strict=True)
    return Lengths("", *map(np.concatenate, columns))
