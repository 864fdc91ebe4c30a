"""What a decoder is asked, and what it answers. All engines speak these."""

import time
from dataclasses import dataclass, field
from typing import Literal

from pipeline.decoding.sampling import Sampling
from pipeline.files import digest


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json_schema", "regex", "ebnf"]
    text: str


@dataclass(frozen=True)
class Thinking:
    """Reasoning that may come before an answer. A grammar leaves it free."""

    opener: str  # empty where the prompt has written it
    closing_tag: str
    lead_in: str = ""  # what the template has between that tag and the answer


@dataclass(frozen=True)
class Request:
    input_ids: list[int]
    seed: int = 0
    grammar: Grammar | None = None
    where: str = ""  # the file and line that it came from
    room: int | None = None  # the tokens that fit after this prompt
    thinking: Thinking | None = None

    def longest_answer(self, options: "DecodeOptions") -> int:
        return min(options.max_new_tokens, self.room or options.max_new_tokens)


@dataclass(frozen=True)
class DecodeOptions:
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    batch_size: int = 1
    confidence_threshold: float = 0.0  # a block ends before the first proposal whose confidence is lower
    mask_drafter: bool = False  # whether the grammar constrains proposals too


@dataclass(frozen=True)
class Round:
    proposed: list[int]
    accepted: int


@dataclass
class Generation:
    output_ids: list[int] = field(default_factory=list)
    finished: bool = False  # ended by a stop token, not by the length limit
    rounds: list[Round] = field(default_factory=list)
    # Entry n counts the rounds that accepted n proposals. A serving engine reports this and no rounds.
    accepted_counts: list[int] = field(default_factory=list)
    # When its first token came and its last, by the clock of the process that got them.
    began: float = field(default=0.0, compare=False)
    ended: float = field(default=0.0, compare=False)

    def add(self, tokens: list[int]) -> None:
        self.ended = time.perf_counter()
        if not self.output_ids:
            self.began = self.ended
        self.output_ids += tokens


def seed_for(*parts: object) -> int:
    """Derive a request's seed from the run's seed and whatever tells the request from the others."""
    return int(digest(parts)[:15], 16)
