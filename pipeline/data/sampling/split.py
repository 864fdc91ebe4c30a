"""Which conversations are held out of training, and whether prompts have been trained on."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from pipeline.blocks import Bools, Ints
from pipeline.data.conversations.joining import Digests
from pipeline.data.prepared import Prepared

SPLIT_RULES = 3  # raise it whenever the same data may be found, joined or split otherwise than before
HELD_OUT_SHARE = 0.05  # of each source's samples, at most


@dataclass(frozen=True)
class Split:
    used: list[Ints]  # for each source, the samples to train on
    prompts: list[list[int]]  # those held out


@dataclass(frozen=True)
class Measured:
    """A prompt that a drafter is measured on."""

    input_ids: list[int]
    labels: Collection[int] = ()  # that its conversation could have


def prompts_in(input_ids: Ints, supervised: Bools) -> list[Ints]:
    """Return the tokens before each reply, or the first half of a text that is supervised throughout."""
    starts = np.flatnonzero(supervised[1:] > supervised[:-1]) + 1
    return [input_ids[:start] for start in ([len(input_ids) // 2] if supervised[0] else []) + starts.tolist()]


def prompt_key(prompt: Ints | list[int]) -> int:
    return int.from_bytes(hashlib.sha256(np.asarray(prompt, "<i8").tobytes()).digest()[:8])


def hold_out_conversations(sources: Sequence[Prepared], count: int) -> Split:
    """Hold out up to `count` conversations whole, in every source, and take `count` prompts from them."""
    if count == 0:
        return Split([np.arange(len(source)) for source in sources], [])
    keys = [_first_keys(source) for source in sources]
    labels = [_labels(source, own) for source, own in zip(sources, keys, strict=True)]
    sizes = [Counter(own.tolist()) for own in labels]
    room = [int(len(source) * HELD_OUT_SHARE) for source in sources]
    held: list[int] = []
    for own_keys, own_labels in zip(keys, labels, strict=True):
        wanted = min(count, len(held) + math.ceil(count / len(sources)))
        # In the order of their hashes, which does not depend on the order of the records.
        for label in dict.fromkeys(own_labels[np.argsort(own_keys)].tolist()):
            if len(held) == wanted:
                break
            left = [space - size[label] for space, size in zip(room, sizes, strict=True)]
            if label not in held and min(left) >= 0:
                held.append(label)
                room = left

    used = [np.flatnonzero(~np.isin(own, np.array(held, np.uint64))) for own in labels]
    turns = [_prompts_of(label, sources, labels) for label in held]
    trained = _trained_among([prompt for own in turns for prompt in own], sources, used)
    unseen = [[prompt for prompt in own if prompt_key(prompt) not in trained] for own in turns]
    return Split(used, [prompt.tolist() for prompt in _at_every_depth(unseen, count)])


def leave_out(sources: Sequence[Prepared], measured: Sequence[Measured]) -> Split:
    """Leave out these prompts' conversations, and every other that has a reply to one of them."""
    labels = [_labels(source, _first_keys(source)) for source in sources]
    every_sample = [np.arange(len(source)) for source in sources]
    replies = _replies_to([one.input_ids for one in measured], sources, every_sample)
    found = [labels[source][number] for source, number, _ in replies]
    left_out = np.array([*found, *(label for one in measured for label in one.labels)], np.uint64)
    return Split([np.flatnonzero(~np.isin(own, left_out)) for own in labels], [])


def are_trained_on(measured: Sequence[Measured], sources: Sequence[Prepared], used: Sequence[Ints]) -> list[bool]:
    """Tell of each prompt whether its conversation is trained on, or some training sample holds a reply to it."""
    answered = _trained_among([one.input_ids for one in measured], sources, used)
    labels = {label for source, own in zip(sources, used, strict=True) for label in source.conversations[own].tolist()}
    return [prompt_key(one.input_ids) in answered or not labels.isdisjoint(one.labels) for one in measured]


def _first_keys(source: Prepared) -> Digests:
    return np.array([prompt_key(prompts_in(*source[number])[0]) for number in range(len(source))], np.uint64)


def _labels(source: Prepared, first_keys: Digests) -> Digests:
    """Tokens and texts have no messages to be joined by, so they go by their first prompts."""
    return np.where(source.conversations == 0, first_keys, source.conversations)


def _prompts_of(label: int, sources: Sequence[Prepared], labels: list[Digests]) -> list[Ints]:
    """Return a conversation's distinct prompts, from the shortest on."""
    prompts = {
        prompt_key(prompt): prompt
        for source, own in zip(sources, labels, strict=True)
        for number in np.flatnonzero(own == label).tolist()
        for prompt in prompts_in(*source[number])
    }
    return [prompts[key] for key in sorted(prompts, key=lambda key: (len(prompts[key]), key))]


def _at_every_depth(conversations: list[list[Ints]], count: int) -> Iterator[Ints]:
    """Take from each conversation in turn, at the depth that is least taken, and then farthest from those taken."""
    left = [dict(enumerate(prompts)) for prompts in conversations]
    count = min(count, sum(map(len, left)))
    taken: Counter[int] = Counter()
    for own in cycle(left):
        if taken.total() == count:
            return
        if own:
            depth = min(own, key=lambda one: (taken[one], -min((abs(one - other) for other in taken), default=0)))
            taken[depth] += 1
            yield own.pop(depth)


def _trained_among(
    prompts: Collection[Ints | list[int]], sources: Sequence[Prepared], used: Sequence[Ints]
) -> set[int]:
    return {key for _, _, key in _replies_to(prompts, sources, used)}


def _replies_to(
    prompts: Collection[Ints | list[int]], sources: Sequence[Prepared], among: Sequence[Ints]
) -> Iterator[tuple[int, int, int]]:
    """Yield the source, the sample and the prompt's key of each reply to one of these prompts."""
    keys = set(map(prompt_key, prompts))
    lengths = set(map(len, prompts))
    for place, (source, numbers) in enumerate(zip(sources, among, strict=True)):
        for number in numbers if prompts else ():
            for prompt in prompts_in(*source[number]):
                if len(prompt) in lengths and (key := prompt_key(prompt)) in keys:
                    yield place, number, key
