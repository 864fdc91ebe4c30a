"""Plan each step once, in the background, for both the stream and the loop."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from pipeline.data.sampling.feeds import Feed, deal
from pipeline.data.sampling.sampler import Sampler

Dealt = list[tuple[Feed, int]]  # a step's micro-batches, each with its rank


class StepsAhead:
    def __init__(self, sampler: Sampler, steps: range, ranks: int) -> None:
        self._sampler = sampler
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1)
        self._planned = self._plan_each(steps)
        self._for_loop: deque[Dealt] = deque()
        self._for_stream: deque[tuple[Feed, int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def next_step(self) -> Dealt:
        if not self._for_loop:
            self._take_one()
        return self._for_loop.popleft()

    def feeds(self) -> Iterator[tuple[Feed, int]]:
        while self._for_stream or self._take_one():
            yield self._for_stream.popleft()

    def _take_one(self) -> bool:
        dealt = next(self._planned, None)
        if dealt is not None:
            self._for_loop.append(dealt)
            self._for_stream.extend(dealt)
        return dealt is not None

    def _plan_each(self, steps: range) -> Iterator[Dealt]:
        following = self._thread.submit(self._deal, steps.start)
        for step in steps:
            dealt = following.result()
            if step + 1 in steps:
                following = self._thread.submit(self._deal, step + 1)
            yield dealt

    def _deal(self, step: int) -> Dealt:
        feeds = self._sampler.feeds(step)
        return list(zip(feeds, deal([feed.batch for feed in feeds], self._ranks), strict=True))
