"""Time requests under a steady load, by one rule for every engine."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from typing import Protocol

from pipeline.decoding.requests import DecodeOptions, Generation, Request

WARM_UP_TOKENS = 4


class Timeable(Protocol):
    def submit(self, key: str, request: Request, options: DecodeOptions) -> None: ...

    def collect(self) -> dict[str, Generation]: ...

    def forget(self) -> None:
        """Drop the requests under way, and all that is remembered of earlier ones."""


@dataclass(frozen=True)
class Trial:
    """Prompts that are timed while others keep `load` requests running, from before the first to after the last."""

    load: int
    timed: list[Request]
    others: list[Request]
    answer_tokens: int  # of a usual answer

    def mapped(self, change: Callable[[Request], Request]) -> "Trial":
        return replace(self, timed=list(map(change, self.timed)), others=list(map(change, self.others)))

    def queue(self) -> Iterator[tuple[int | None, Request]]:
        """Yield requests with their places in `timed`. The first ones warm up, and end at spread-out times."""
        others = cycle(self.others)
        for place, request in enumerate(islice(others, self.load)):
            tokens = WARM_UP_TOKENS + self.answer_tokens * place // self.load
            yield None, replace(request, room=min(tokens, request.room or tokens))
        yield from chain(enumerate(self.timed), ((None, request) for request in others))


@dataclass(frozen=True)
class Timing:
    """Of one request, from the moment that it was sent."""

    tokens: int
    first_token_seconds: float
    seconds: float
    answer: Generation = field(default_factory=Generation, compare=False, repr=False)


@dataclass(frozen=True)
class Visit:
    """What one arm did in one round."""

    timings: dict[int, list[Timing]]  # by load, in the order of the trial's prompts
    left_out: dict[int, str]  # the other loads, each with a sentence that says why
    most_running: int | None = None
    cache_tokens: int | None = None


def run_trial(engine: Timeable, trial: Trial, options: DecodeOptions) -> list[Timing]:
    options = replace(options, batch_size=trial.load)
    queue = enumerate(trial.queue())
    under_way: dict[str, tuple[int | None, float]] = {}
    timings: dict[int, Timing] = {}
    while len(timings) < len(trial.timed):
        for key, (place, request) in islice(queue, trial.load - len(under_way)):
            under_way[str(key)] = place, time.perf_counter()
            engine.submit(str(key), request, options)
        for name, generation in engine.collect().items():
            place, sent = under_way.pop(name)
            if place is not None:
                tokens = len(generation.output_ids)
                timings[place] = Timing(tokens, generation.began - sent, generation.ended - sent, generation)
    engine.forget()
    return [timings[place] for place in range(len(trial.timed))]
