"""Which prompts are timed in which round, and the order in which the arms take their turns."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TypeVar

from actors.engines.trials import Trial
from jobs.config.schema import DecodeSettings
from pipeline.decoding.requests import Request

ROUNDS = 4
OWN_PROMPTS = 8
SERVER_PROMPTS = 32  # which cost little beside its starts
CHOOSING_SHARE = 1 / 3

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """The prompts that are timed at one load in one round, by their numbers. No other round has them."""

    load: int
    choosing: range  # on which the best command is chosen
    reported: range

    @property
    def prompts(self) -> list[int]:
        return [*self.choosing, *self.reported]

    def trial(self, requests: list[Request], answer_tokens: int) -> Trial:
        timed = self.prompts
        others = [request for number, request in enumerate(requests) if number not in timed] or requests
        start = timed[0] % len(others)
        others = list(islice(cycle(others), start, start + min(len(others), 4 * self.load)))
        return Trial(self.load, [requests[number] for number in timed], others, answer_tokens)


def rounds_of(decode: DecodeSettings, prompts: int, on_server: bool) -> list[list[Slot]]:
    """Return each round's slots. Our own decoder has no command to choose, and changes arms at no cost."""
    wanted = decode.timed_prompts or (SERVER_PROMPTS if on_server else OWN_PROMPTS)
    reserved = int(CHOOSING_SHARE * prompts) if on_server else 0
    rounds: dict[int, list[Slot]] = {}
    for load in decode.timed_loads:
        count = decode.rounds or (ROUNDS if on_server or load > 1 else wanted)
        reported = min(prompts - reserved, max(wanted, count * (load // 2)))
        choosing = min(reserved, (reported + 1) // 2)
        count = min(count, reported)
        for number in range(count):
            own = range(number, choosing, count), range(reserved + number, reserved + reported, count)
            rounds.setdefault(number, []).append(Slot(load, *own))
    return list(rounds.values())


def turns(arms: Sequence[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Go A B, B A, so that a steady drift of the machine favours no arm, and a server stays up for two turns."""
    for number in range(rounds):
        for arm in reversed(arms) if number % 2 else arms:
            yield number, arm


def mixed(requests: list[Request]) -> list[Request]:
    """Drop repeats, which a server would have cached, and shuffle, so that every set has its share of each round."""
    distinct = list({tuple(request.input_ids): request for request in requests}.values())
    random.Random(0).shuffle(distinct)
    return distinct
