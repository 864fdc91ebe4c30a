"""A micro-batch together with where its states come from, and how samples are packed into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.blocks import Crop, MicroBatch

Bundle = list[Crop]  # what one capture holds, end to end


class Excerpt(NamedTuple):
    """Where a sample's states lie."""

    bundle: int
    crop: int  # in that bundle
    rows: slice  # of the bundle's


class Lot(NamedTuple):
    """Sessions whose states are held while their replies are drawn. A source's lots come one after another."""

    source: int
    epoch: int
    number: int


@dataclass(frozen=True)
class Feed:
    batch: MicroBatch
    tokens: int  # of its samples, before they were cropped
    bundles: list[Bundle]  # all those of its lot, or else one of its own
    excerpts: list[Excerpt]  # for each sample
    lot: Lot | None = None

    @classmethod
    def alone(cls, batch: MicroBatch, crops: Bundle) -> "Feed":
        excerpts = [Excerpt(0, number, slice(*batch.offsets[number : number + 2])) for number in range(len(crops))]
        return cls(batch, sum(len(crop.input_ids) for crop in crops), [crops], excerpts)

    @property
    def needed(self) -> list[int]:
        """The bundles that it reads from."""
        return sorted({excerpt.bundle for excerpt in self.excerpts})

    def pieces(self) -> list[tuple[int, slice]]:
        """Return its rows as places in `needed` and rows of those bundles. Neighbours become one piece."""
        needed = self.needed
        pieces: list[tuple[int, slice]] = []
        for bundle, _, rows in self.excerpts:
            place = needed.index(bundle)
            if pieces and pieces[-1][0] == place and pieces[-1][1].stop == rows.start:
                rows = slice(pieces.pop()[1].start, rows.stop)
            pieces.append((place, rows))
        return pieces


def _weight(batch: MicroBatch) -> int:
    # A slot passes the layers and the head, and a token neither.
    return len(batch.input_ids) + 4 * int(batch.valid_counts.sum())


def pack(samples: Sequence[MicroBatch], max_tokens: int, max_blocks: int) -> list[list[int]]:
    """Group the samples' indices by first fit, heaviest first. Only a sample on its own may pass a cap."""
    weights = list(map(_weight, samples))
    groups: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for number in sorted(range(len(samples)), key=weights.__getitem__, reverse=True):
        tokens = len(samples[number].input_ids)
        blocks = len(samples[number].anchors)
        fitting = (
            i for i, (tokens_left, blocks_left) in enumerate(room) if tokens <= tokens_left and blocks <= blocks_left
        )
        index = next(fitting, len(room))
        if index == len(room):
            groups.append([])
            room.append((max_tokens, max_blocks))
        groups[index].append(number)
        tokens_left, blocks_left = room[index]
        room[index] = (tokens_left - tokens, blocks_left - blocks)
    return sorted(groups, key=lambda group: sum(weights[number] for number in group), reverse=True)


def deal(batches: Sequence[MicroBatch], ranks: int) -> list[int]:
    """Choose the rank for each micro-batch: always the one with the least work so far."""
    loads = [0] * ranks
    dealt = []
    for batch in batches:
        dealt.append(loads.index(min(loads)))
        loads[dealt[-1]] += _weight(batch)
    return dealt
