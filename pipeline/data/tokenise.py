"""Turn records into samples, in worker processes once there are enough of them to pay for the start."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.data.chat.rendering import today
from pipeline.data.chat.template import ChatFormat
from pipeline.data.conversations.joining import Conversations, Membership
from pipeline.data.conversations.outline import Outline, as_context, outline_of
from pipeline.data.processes import Processes
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record
from pipeline.data.reading.tally import NO_REPLY_WITHIN
from pipeline.target.spec import TargetSpec

BATCH_RECORDS = 500
BATCH_CHARACTERS = 2**20
SERIAL_BATCHES = 16
Result = TypeVar("Result")
Item = tuple[Record, Membership | None]


@dataclass(frozen=True)
class TokenRules:
    max_length: int
    columns: Columns = field(default_factory=Columns)
    template_options: dict[str, Any] = field(default_factory=dict)
    last_turn_only: bool = False
    date: str = field(default_factory=today)
    joined: bool = True  # or each record stands alone

    def chat_format(self, target: TargetSpec) -> ChatFormat:
        return ChatFormat(target, self.template_options, self.date)


@dataclass(frozen=True)
class Tokenised:
    where: str
    samples: list[tuple[NDArray[np.int32], NDArray[np.bool_]]]
    conversation: int | None = None
    repeated_replies: int = 0  # those that other records' samples train
    truncated: bool = False
    lost_reasoning: bool = False
    skip_reason: str | None = None
    refusable: tuple[str, ...] | None = None


def _outline(item: Item, chat: ChatFormat, rules: TokenRules) -> Outline | None:
    record, _ = item
    try:
        return outline_of(recognise(record, rules.columns), chat, record)
    except SkipRecord:
        return None


def _tokenise(item: Item, chat: ChatFormat, rules: TokenRules) -> Tokenised:
    record, member = item
    limit = rules.max_length
    repeated = 0
    try:
        example = recognise(record, rules.columns)
        if member is not None and isinstance(example, Conversation):
            own = as_context(example, member.others_turns)
            repeated = _trained_replies(example) - _trained_replies(own)
            if repeated and not _trained_replies(own):
                return Tokenised(record.where, [], repeated_replies=repeated, refusable=example.refusable)
            example = own
        elif member is not None and member.is_repeat:
            return Tokenised(record.where, [], repeated_replies=1, refusable=example.refusable)
        whole = chat.samples(example, limit, rules.last_turn_only)
    except SkipRecord as reason:
        return Tokenised(record.where, [], skip_reason=str(reason))
    truncated = any(len(sample.input_ids) > limit for sample in whole)
    samples = []
    for sample in whole:
        mask = np.array(sample.supervised[:limit], bool)
        if (mask[:-1] & mask[1:]).any():
            samples.append((np.array(sample.input_ids[:limit], np.int32), mask))
    if samples:
        lost_reasoning = any(sample.lost_reasoning for sample in whole)
        conversation = member.conversation if member else None
        return Tokenised(
            record.where, samples, conversation, repeated, truncated, lost_reasoning, refusable=example.refusable
        )
    problem = f"{NO_REPLY_WITHIN} data.max_length={limit}" if truncated else "has no two supervised tokens in a row"
    return Tokenised(record.where, [], skip_reason=problem)


def _trained_replies(example: Conversation) -> int:
    replies = (message for message in example.messages if message["role"] == "assistant")
    return sum(reply["content"] is not None and reply.get("weight") != 0 for reply in replies)


_worker_chat: ChatFormat


def _start_worker(target: TargetSpec, rules: TokenRules) -> None:
    global _worker_chat
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _worker_chat = rules.chat_format(target)


def _work(task: Callable[[Item, ChatFormat, TokenRules], Result], items: list[Item], rules: TokenRules) -> list[Result]:
    return [task(item, _worker_chat, rules) for item in items]


def _batches(items: Iterator[Item]) -> Iterator[list[Item]]:
    batch = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += item[0].characters
        if len(batch) == BATCH_RECORDS or characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


class Tokeniser:
    """Records pass twice: to be joined, and to be tokenised. Only a few batches are in memory at a time."""

    def __init__(self, target: TargetSpec, rules: TokenRules, workers: int = 1) -> None:
        self.chat = rules.chat_format(target)
        self.rules = rules
        self.target = target
        self._workers = workers
        self._pool: Processes | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._pool is not None:
            self._pool.__exit__(*error)

    def join(self, records: Iterable[Record]) -> Conversations:
        return Conversations(self._each(_outline, zip(records, repeat(None))))

    def tokenise(self, records: Iterable[Record], members: Iterable[Membership | None] = ()) -> Iterator[Tokenised]:
        """Yield one result for each record, in order."""
        return self._each(_tokenise, zip(records, chain(members, repeat(None)), strict=False))

    def _each(self, task: Callable[[Item, ChatFormat, TokenRules], Result], items: Iterator[Item]) -> Iterator[Result]:
        batches = _batches(items)
        opening = list(islice(batches, SERIAL_BATCHES))
        if self._workers == 1 or len(opening) < SERIAL_BATCHES:
            yield from (task(item, self.chat, self.rules) for batch in chain(opening, batches) for item in batch)
            return
        self._pool = self._pool or Processes(
            self._workers, multiprocessing.get_context("spawn"), _start_worker, (self.target, self.rules)
        )
        running: deque[Future[list[Result]]] = deque()
        for batch in chain(opening, batches):
            running.append(self._pool.submit(_work, task, batch, self.rules))
            if len(running) > 2 * self._workers:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()
