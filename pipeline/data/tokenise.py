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

from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.examples import recognise
from pipeline.data.reading.formats import Record
from pipeline.data.reading.messages import SkipRecord
from pipeline.target.spec import TargetSpec

BATCH_ROWS = 500
SERIAL_BATCHES = 16


@dataclass(frozen=True)
class TokenRules:
    max_length: int
    columns: Columns = field(default_factory=Columns)
    template_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tokenised:
    where: str
    samples: list[tuple[NDArray[np.int32], NDArray[np.bool_]]]
    truncated: bool = False
    skip_reason: str | None = None


def _tokenise(record: Record, chat: ChatFormat, rules: TokenRules) -> Tokenised:
    try:
        whole = chat.samples(recognise(record, rules.columns))
    except SkipRecord as reason:
        return Tokenised(record.where, [], skip_reason=str(reason))
    limit = rules.max_length
    truncated = any(len(sample.input_ids) > limit for sample in whole)
    cut = ((np.array(s.input_ids[:limit], np.int32), np.array(s.supervised[:limit], bool)) for s in whole)
    if samples := [(ids, mask) for ids, mask in cut if (mask[:-1] & mask[1:]).any()]:
        return Tokenised(record.where, samples, truncated)
    problem = f"has no reply within data.max_length={limit}" if truncated else "has no two supervised tokens in a row"
    return Tokenised(record.where, [], skip_reason=problem)


_worker_chat: ChatFormat


def _start_worker(target: TargetSpec, rules: TokenRules) -> None:
    global _worker_chat
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _worker_chat = ChatFormat(target, rules.template_options)


def _work(records: list[Record], rules: TokenRules) -> list[Tokenised]:
    return [_tokenise(record, _worker_chat, rules) for record in records]


def tokenise(records: Iterator[Record], target: TargetSpec, rules: TokenRules, workers: int) -> Iterator[Tokenised]:
    """One result for each record, in order. Only a few batches are in memory at a time."""
    batches = iter(lambda: list(islice(records, BATCH_ROWS)), [])
    opening = list(islice(batches, SERIAL_BATCHES))
    if workers == 1 or len(opening) < SERIAL_BATCHES:
        chat = ChatFormat(target, rules.template_options)
        yield from (_tokenise(record, chat, rules) for batch in chain(opening, batches) for record in batch)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (target, rules)) as pool:
        running: deque[Future[list[Tokenised]]] = deque()
        for batch in chain(opening, batches):
            running.append(pool.submit(_work, batch, rules))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()
