"""How the releases held prompts out, before records were joined into conversations. Their runs keep those splits."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pipeline.blocks import Ints
from pipeline.data.prepared import Prepared
from pipeline.data.sampling.shuffling import shuffled
from pipeline.data.sampling.split import HELD_OUT_SHARE, Split, prompt_key, prompts_in


def hold_out_records(sources: Sequence[Prepared], count: int) -> Split:
    """Split as the first release did, which held a file's records out by their number."""
    used = []
    prompts = []
    for source in sources:
        kept = source.tally.kept
        held = shuffled(kept, 0)[: min(math.ceil(count / len(sources)), int(kept * HELD_OUT_SHARE))]
        used.append(np.flatnonzero(~np.isin(source.records, held)))
        prompts += [_first_prompt(source, record).tolist() for record in held]
    return Split(used, prompts)


def hold_out_first_prompts(sources: Sequence[Prepared], count: int) -> Split:
    """Split as the second release did: a prompt goes with every record whose first trained reply follows it."""
    keys = [[prompt_key(_first_prompt(source, record)) for record in range(source.tally.kept)] for source in sources]
    sizes = [Counter(own) for own in keys]
    room = [int(len(own) * HELD_OUT_SHARE) for own in keys]
    held: dict[int, list[int]] = {}
    for source, own in zip(sources, keys, strict=True):
        wanted = min(count, len(held) + math.ceil(count / len(sources)))
        for key, record in sorted({key: record for record, key in enumerate(own)}.items()):
            left = [space - size[key] for space, size in zip(room, sizes, strict=True)]
            if len(held) < wanted and key not in held and min(left) >= 0:
                held[key] = _first_prompt(source, record).tolist()
                room = left
    is_held = [np.array([key in held for key in own]) for own in keys]
    used = [np.flatnonzero(~own[source.records]) for source, own in zip(sources, is_held, strict=True)]
    return Split(used, list(held.values()))


def _first_prompt(source: Prepared, record: int) -> Ints:
    return prompts_in(*source[int(np.searchsorted(source.records, record))])[0]
