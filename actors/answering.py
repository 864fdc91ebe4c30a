"""A rolling window of questions on each engine or on the user's server, so that no answer waits for a longer one."""

import math
from collections.abc import Iterator
from itertools import islice

from actors.runtime.pool import Call, Pool
from actors.target_worker import TargetWorker
from pipeline.data.chat.answering import Question
from pipeline.data.chat.dialogues import Dialogues, Records, Writer
from pipeline.decoding.requests import DecodeOptions


def answer_all(
    pool: Pool[TargetWorker],
    questions: Iterator[Question],
    count: int,
    options: DecodeOptions,
    seed: int,
    longest: int,
) -> Iterator[Records]:
    """Yield records as they are finished, in any order."""
    # Each engine holds as many questions again as it runs, so that one starts the moment that another ends.
    window = min(2 * options.batch_size, math.ceil(count / len(pool)))
    held: list[dict[str, Question]] = [{} for _ in range(len(pool))]
    calls: dict[int, Call[Records]] = {}

    def refill(index: int) -> None:
        own = held[index]
        own.update({question.key: question for question in islice(questions, window - len(own))})
        if own:
            calls[index] = pool.submit_to(index, TargetWorker.answer, list(own.values()), options, seed, longest)

    for index in range(len(pool)):
        refill(index)
    while calls:
        pool.wait()
        for index in [index for index, call in calls.items() if call.done]:
            records = calls.pop(index).result
            for key in records:
                del held[index][key]
            refill(index)
            yield records


def answer_on_server(
    server: Writer,
    dialogues: Dialogues,
    questions: Iterator[Question],
    options: DecodeOptions,
    seed: int,
    longest: int,
) -> Iterator[Records]:
    """Yield records as they are finished. The server never has more than a batch of requests."""
    while True:
        for question in islice(questions, options.batch_size - len(dialogues)):
            dialogues.begin(server, question, options, seed, longest)
        if not dialogues:
            return
        if records := dialogues.advance(server, options):
            yield records
