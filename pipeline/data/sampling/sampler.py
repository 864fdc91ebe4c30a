"""Which samples, anchors and micro-batches make up each step.

A step is a pure function of the seed, its number and the data. So the state to resume from is one integer, any
micro-batch can be captured again, and the number of ranks changes only who trains on which.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from pipeline.blocks import Bools, Ints, MicroBatch

ORDER, MIXTURE, ANCHORS = range(3)  # separate random streams


class Samples(Protocol):
    def __getitem__(self, number: int) -> tuple[Ints, Bools]: ...


@dataclass(frozen=True)
class Part:
    """One source of a mixture."""

    samples: Samples
    used: Ints  # the samples that are not held out
    weight: float


@dataclass(frozen=True)
class SamplerOptions:
    seed: int
    batch_size: int  # samples a step
    anchors: int  # blocks a sample, at most
    proposals: int
    max_tokens: int  # in a micro-batch
    max_blocks: int


def scrambled(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's output function. NumPy's generators may change, and a resumed run must not."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(count: int, *seeds: int) -> Ints:
    key = np.zeros(1, np.uint64)
    for seed in seeds:
        key = scrambled(key ^ np.uint64(seed))
    return np.argsort(scrambled(key + np.arange(count, dtype=np.uint64)))


class Sampler:
    """Epochs follow one another without a gap: a step that reaches the end of one goes on into the next."""

    def __init__(self, parts: Sequence[Part], options: SamplerOptions) -> None:
        self.options = options
        self._parts = parts
        self.epoch_samples = sum(len(part.used) for part in parts)
        weights = np.array([part.weight for part in parts])
        self._quotas = np.maximum(1, np.round(weights / weights.sum() * self.epoch_samples)).astype(np.int64)
        self._ends = np.cumsum(self._quotas)
        self._order = lru_cache(2 * len(parts) + 2)(shuffled)

    def micro_batches(self, step: int) -> list[MicroBatch]:
        """Return the micro-batches of the 0-based `step`, heaviest first."""
        first = step * self.options.batch_size
        samples = [self._sample(draw) for draw in range(first, first + self.options.batch_size)]
        return pack(samples, self.options.max_tokens, self.options.max_blocks)

    def most_samples(self) -> int:
        """Return how many samples the fullest micro-batch of the first step holds."""
        return max(len(batch.offsets) - 1 for batch in self.micro_batches(0))

    def _sample(self, draw: int) -> MicroBatch:
        seed = self.options.seed
        epoch, place = divmod(draw, int(self._ends[-1]))
        # The epoch says which source this draw is from. The source runs through epochs of its own.
        turn = self._order(int(self._ends[-1]), seed, MIXTURE, epoch)[place]
        source = int(np.searchsorted(self._ends, turn, "right"))
        part = self._parts[source]
        quota = self._quotas[source]
        own_epoch, own_place = divmod(int(epoch * quota + turn - (self._ends[source] - quota)), len(part.used))
        number = int(part.used[self._order(len(part.used), seed, ORDER, source, own_epoch)[own_place]])

        input_ids, supervised = part.samples[number]
        candidates = np.flatnonzero(supervised[:-1] & supervised[1:])
        chosen = shuffled(len(candidates), seed, ANCHORS, source, own_epoch, number)[: self.options.anchors]
        return MicroBatch.of_sample(input_ids, supervised, np.sort(candidates[chosen]), self.options.proposals)


def _weight(batch: MicroBatch) -> int:
    # A slot passes the layers and the head, and a token neither.
    return len(batch.input_ids) + 4 * int(batch.valid_counts.sum())


def pack(samples: Sequence[MicroBatch], max_tokens: int, max_blocks: int) -> list[MicroBatch]:
    """Pack by first fit, heaviest first. No sample is split, and only a sample on its own may pass a cap."""
    groups: list[list[MicroBatch]] = []
    room: list[tuple[int, int]] = []
    for sample in sorted(samples, key=_weight, reverse=True):
        tokens = len(sample.input_ids)
        blocks = len(sample.anchors)
        fitting = (
            i for i, (tokens_left, blocks_left) in enumerate(room) if tokens <= tokens_left and blocks <= blocks_left
        )
        index = next(fitting, len(room))
        if index == len(room):
            groups.append([])
            room.append((max_tokens, max_blocks))
        groups[index].append(sample)
        tokens_left, blocks_left = room[index]
        room[index] = (tokens_left - tokens, blocks_left - blocks)
    return sorted(map(MicroBatch.join, groups), key=_weight, reverse=True)


def deal(batches: Sequence[MicroBatch], ranks: int) -> list[int]:
    """Choose the rank for each micro-batch: always the one with the least work so far."""
    loads = [0] * ranks
    dealt = []
    for batch in batches:
        dealt.append(loads.index(min(loads)))
        loads[dealt[-1]] += _weight(batch)
    return dealt
