"""Turn records into samples, in worker processes once there are enough of them to pay for the start."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.chat.rendering import today
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import recognise
from pipeline.data.reading.records import Record
from pipeline.target.spec import TargetSpec

BATCH_RECORDS = 500
BATCH_CHARACTERS = 2**20
SERIAL_BATCHES = 16


@dataclass(frozen=True)
class TokenRules:
    max_length: int
    columns: Columns = field(default_factory=Columns)
    template_options: dict[str, Any] = field(default_factory=dict)
    last_turn_only: bool = False
    date: str = field(default_factory=today)

    def chat_format(self, target: TargetSpec) -> ChatFormat:
        return ChatFormat(target, self.template_options, self.date)


@dataclass(frozen=True)
class Tokenised:
    where: str
    samples: list[tuple[NDArray[np.int32], NDArray[np.bool_]]]
    truncated: bool = False
    lost_reasoning: bool = False
    skip_reason: str | None = None


def tokenise_record(record: Record, chat: ChatFormat, rules: TokenRules) -> Tokenised:
    limit = rules.max_length
    try:
        whole = chat.samples(recognise(record, rules.columns), limit, rules.last_turn_only)
    except SkipRecord as reason:
        return Tokenised(record.where, [], skip_reason=str(reason))
    truncated = any(len(sample.input_ids) > limit for sample in whole)
    samples = []
    for sample in whole:
        mask = np.array(sample.supervised[:limit], bool)
        if (mask[:-1] & mask[1:]).any():
            samples.append((np.array(sample.input_ids[:limit], np.int32), mask))
    if samples:
        return Tokenised(record.where, samples, truncated, any(sample.lost_reasoning for sample in whole))
    problem = f"has no reply within data.max_length={limit}" if truncated else "has no two supervised tokens in a row"
    return Tokenised(record.where, [], skip_reason=problem)


_worker_chat: ChatFormat


def _start_worker(target: TargetSpec, rules: TokenRules) -> None:
    global _worker_chat
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _worker_chat = rules.chat_format(target)


def _work(records: list[Record], rules: TokenRules) -> list[Tokenised]:
    return [tokenise_record(record, _worker_chat, rules) for record in records]


def _batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    batch = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += record.characters
        if len(batch) == BATCH_RECORDS or characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def tokenise(records: Iterator[Record], target: TargetSpec, rules: TokenRules, workers: int) -> Iterator[Tokenised]:
    """Yield one result for each record, in order. Only a few batches are in memory at a time."""
    batches = _batches(records)
    opening = list(islice(batches, SERIAL_BATCHES))
    if workers == 1 or len(opening) < SERIAL_BATCHES:
        chat = rules.chat_format(target)
        yield from (tokenise_record(record, chat, rules) for batch in chain(opening, batches) for record in batch)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (target, rules)) as pool:
        running: deque[Future[list[Tokenised]]] = deque()
        for batch in chain(opening, batches):
            running.append(pool.submit(_work, batch, rules))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()
