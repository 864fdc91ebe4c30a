"""Read the data once, and find how long each record's prompt is and how many answers it needs.

To tokenise every prompt would take as long again as `regenerate` does to read them. So the first ones, a sample and
each that is longer than all before it are tokenised, and the others are judged by their bytes.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jobs.config.schema import DataSettings
from jobs.inputs.sources import data_sources, outputs_but_answers, refuse_test_sets
from jobs.planning.workload import FAULTY, Basis, CountedWorkload, Lengths
from pipeline.data.chat.answering import without_replies
from pipeline.data.chat.keeping import example_to_answer
from pipeline.data.chat.template import ChatFormat
from pipeline.data.conversations.joining import Conversations, Membership
from pipeline.data.conversations.outline import Outline, outline_of, reply_places
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Completion, Conversation, Example, Tokens
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import NO_CALL, UNWANTED, Tally
from pipeline.errors import UserError

FIRST_TOKENISED = 1000  # of each source
ONE_TOKENISED_IN = 100
LONGER_BY = 1.02
BYTES_A_TOKEN = 4  # for a target that comes without its tokenizer
MESSAGE_BYTES = 40  # stand for what a template adds


class Reply(NamedTuple):
    before: int  # bytes
    size: int
    is_for_the_target: bool
    is_history: bool
    stored_tokens: int  # where the record holds it as tokens
    kept_bytes: int = 0  # with its reasoning, if it is kept as it was logged


@dataclass(frozen=True)
class Sized:
    replies: list[Reply]
    tokens_a_byte: float | None  # where the record was tokenised


def count_workload(
    data: DataSettings, folder: Path | None, chat: ChatFormat | None, keep_replies: bool = False
) -> CountedWorkload:
    """Refuse data of which too much cannot be used, whatever the plan."""
    sources = data_sources(data, "prompts.jsonl", outputs_but_answers(folder))
    refuse_test_sets(sources)
    readers = [_Reader(source, data, chat, keep_replies) for source in sources]
    members = iter(Conversations((outline for reader in readers for outline in reader.read()), to_answer=True))
    lengths = [reader.lengths(members) for reader in readers]
    stored = [tokens for reader in readers for tokens in reader.stored_answers]
    basis: Basis = "tokenizer" if chat else "characters"
    keeps_history = chat is not None and _keeps_history(chat)
    return CountedWorkload(lengths, basis, sum(stored) / len(stored) if stored else None, keeps_history)


def _keeps_history(chat: ChatFormat) -> bool:
    exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    try:
        return len(chat.samples(Conversation(2 * exchange))) == 1
    except (SkipRecord, UserError):  # as without a template
        return False


class _Reader:
    def __init__(self, source: Source, data: DataSettings, chat: ChatFormat | None, keep_replies: bool) -> None:
        self.stored_answers: list[int] = []
        self._source = source
        self._data = data
        self._chat = chat
        self._records: list[Sized | int] = []  # a skipped one stands as its entry in `Lengths.first`
        self._tokenised = np.zeros(2)  # tokens, and their bytes
        self._largest = 0
        self._keep_replies = keep_replies
        self._kept_tokenised = np.zeros(2)  # the same, of kept replies

    def read(self) -> Iterator[Outline | None]:
        tally = Tally()
        for record in self._source.records(self._data.columns):
            try:
                example = example_to_answer(record, self._data.columns, self._keep_replies)
                outline = outline_of(example, self._chat, record) if self._chat else None
                self._records.append(self._sized(example))
                tally.kept += 1
            except SkipRecord as reason:
                outline = None
                self._records.append(0 if str(reason) in (NO_CALL, UNWANTED) else FAULTY)
                tally.skip(record.where, str(reason))
            yield outline
        tally.check(self._source.name, self._data.max_skipped)

    def lengths(self, members: Iterator[Membership | None]) -> Lengths:
        rows = [self._row(record, member) for record, member in zip(self._records, members, strict=False)]
        return Lengths(self._source.name, *np.array(rows, np.int64).T)

    def _sized(self, example: Example) -> Sized:
        replies = _replies_in(example)
        if self._keep_replies:
            replies = _as_kept(example, replies)
        size = max(1, replies[-1].before)
        number = len(self._records)
        is_sampled = number < FIRST_TOKENISED or number % ONE_TOKENISED_IN == 0
        if isinstance(example, Tokens):
            return Sized(replies, tokens_a_byte=1)
        if self._chat is None or not (is_sampled or size > LONGER_BY * self._largest):
            return Sized(replies, None)
        self._largest = max(self._largest, size)
        tokens = len(self._chat.prompt(example))
        if isinstance(example, Conversation):
            size = replies[reply_places(example).index(example.next_reply)].before
        if is_sampled:
            self._tokenised += tokens, size
        if replies[-1].kept_bytes:
            with suppress(SkipRecord):  # training counts those
                written = sum(self._chat.samples(example, last_turn_only=True)[-1].supervised)
                replies[-1] = replies[-1]._replace(stored_tokens=written)
                self._kept_tokenised += written, replies[-1].kept_bytes
        return Sized(replies, tokens / max(1, size))

    def _row(self, record: Sized | int, member: Membership | None) -> tuple[int, ...]:
        if isinstance(record, int):
            return record, 0, 0, 0, 0, 0, 0, 0
        others = member.others_turns if member else []
        own = [
            reply
            for turn, reply in enumerate(record.replies)
            if reply.is_for_the_target and not (reply.is_history and (self._data.last_turn_only or turn in others))
        ]
        self.stored_answers += [reply.stored_tokens for reply in own if reply.stored_tokens]
        tokens, size = self._tokenised
        rate = record.tokens_a_byte or (tokens / size if size else 1 / BYTES_A_TOKEN)
        whole = own[-1].before - sum(reply.size for reply in own[:-1])
        answers = 0 if member and member.is_repeat else len(own)
        kept = [self._kept_tokens(reply) for reply in own if reply.kept_bytes and answers]
        first = max(1, round(rate * own[0].before))
        turns = max(len(record.replies), len(others) + 1)  # a raw prompt has its history inside its text
        history = (reply for turn, reply in enumerate(record.replies[:-1]) if turn in others and reply.kept_bytes)
        before = max((reply.before + reply.size for reply in history if reply.before < own[0].before), default=0)
        repeated = int(rate * before)
        return first, round(rate * whole), answers, turns, len(kept), sum(kept), max(kept, default=0), repeated

    def _kept_tokens(self, reply: Reply) -> int:
        tokens, size = self._kept_tokenised
        return reply.stored_tokens or max(1, round(reply.kept_bytes * (tokens / size if size else 1 / BYTES_A_TOKEN)))


def _as_kept(example: Example, replies: list[Reply]) -> list[Reply]:
    """Every logged reply trains, calls too, unless it has the weight 0."""
    if isinstance(example, Tokens):
        return [replies[0]._replace(kept_bytes=replies[0].stored_tokens)]
    if not isinstance(example, Conversation):
        return [replies[0]._replace(kept_bytes=_bytes(example.reply or "") if isinstance(example, Completion) else 0)]
    kept = []
    for reply, message in zip(replies, map(example.messages.__getitem__, reply_places(example)), strict=True):
        size = 0 if message["content"] is None else 1 + reply.size + _bytes(message.get("reasoning_content", ""))
        trains = not reply.is_history or message.get("weight") != 0
        kept.append(reply._replace(is_for_the_target=trains, kept_bytes=size))
    return kept


def _replies_in(example: Example) -> list[Reply]:
    if isinstance(example, Tokens):
        mask = example.loss_mask or []
        return [Reply(max(1, mask.index(1)) if 1 in mask else len(example.input_ids), 0, True, False, sum(mask))]
    if not isinstance(example, Conversation):
        return [Reply(_bytes(example.text), 0, True, False, 0)]
    replies = []
    before = _bytes(example.tools) if example.tools else 0
    asked = without_replies(example)
    assert isinstance(asked, Conversation)
    for message, blank in zip(example.messages, asked.messages, strict=True):
        size = _bytes(message["content"] or "") + (_bytes(message["tool_calls"]) if "tool_calls" in message else 0)
        before += MESSAGE_BYTES
        if message["role"] == "assistant":
            is_history = message is not example.messages[-1] and message["content"] is not None
            stored = message.get("token_ids")
            tokens = len(stored) if isinstance(stored, list) else 0
            replies.append(Reply(before, size, blank["content"] is None, is_history, tokens))
        before += size
    return replies


def _bytes(value: object) -> int:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return len(text.encode(errors="replace"))
