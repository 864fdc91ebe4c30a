"""Which prompts are held out of training, and whether others have been trained on."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.blocks import Bools, Ints
from pipeline.data.prepared import Prepared

SPLIT_RULES = 2  # raise it whenever the same data may be found or split otherwise than before
HELD_OUT_SHARE = 0.05  # of each source's records, at most


@dataclass(frozen=True)
class Split:
    used: list[Ints]  # for each source, the samples to train on
    prompts: list[list[int]]  # those held out


def first_prompt(input_ids: Ints, supervised: Bools) -> Ints:
    """Return the tokens before the first reply, or the first half of a text that is supervised throughout."""
    return input_ids[: int(supervised.argmax()) or len(input_ids) // 2]


def record_prompt(source: Prepared, record: int) -> Ints:
    return first_prompt(*source[int(np.searchsorted(source.records, record))])


def hold_out_prompts(sources: Sequence[Prepared], count: int) -> Split:
    """Hold out up to `count` distinct prompts, each with every record that opens with it, in any source."""
    if count == 0:
        return Split([np.arange(len(source)) for source in sources], [])
    keys = [[_key(record_prompt(source, record)) for record in range(source.tally.kept)] for source in sources]
    sizes = [Counter(own) for own in keys]
    room = [int(len(own) * HELD_OUT_SHARE) for own in keys]
    held: dict[bytes, list[int]] = {}
    for source, own in zip(sources, keys, strict=True):
        wanted = min(count, len(held) + math.ceil(count / len(sources)))
        # In the order of their hashes, which does not depend on the order of the records.
        for key, record in sorted({key: record for record, key in enumerate(own)}.items()):
            if len(held) == wanted:
                break
            left = [space - size[key] for space, size in zip(room, sizes, strict=True)]
            if key not in held and min(left) >= 0:
                held[key] = record_prompt(source, record).tolist()
                room = left
    used = []
    for source, own in zip(sources, keys, strict=True):
        is_held = np.array([key in held for key in own])
        used.append(np.flatnonzero(~is_held[source.records]))
    return Split(used, list(held.values()))


def count_trained_on(prompts: Collection[list[int]], sources: Sequence[Prepared], used: Sequence[Ints]) -> int:
    """Count the prompts to which some training sample holds a reply."""
    unseen = Counter(_key(np.array(prompt)) for prompt in prompts)
    lengths = {len(prompt) for prompt in prompts}
    for source, numbers in zip(sources, used, strict=True):
        for number in numbers if prompts else ():
            input_ids, supervised = source[number]
            reply_starts = np.flatnonzero(supervised[1:] > supervised[:-1]) + 1
            for length in lengths.intersection([*reply_starts.tolist(), len(first_prompt(input_ids, supervised))]):
                unseen.pop(_key(input_ids[:length]), None)
    return len(prompts) - unseen.total()


def _key(prompt: Ints) -> bytes:
    return hashlib.sha256(prompt.astype("<i8").tobytes()).digest()[:12]
