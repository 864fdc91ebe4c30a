"""What a plan knows of a GPU: its memory, and its rates."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from actors.runtime.gpus import Gpu

MIB = 2**20


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  # bytes, as CUDA reports them. nvidia-smi shows some 500 MiB more, which the driver keeps.
    flops: float  # dense bf16, as published
    bandwidth: float  # bytes a second
    capability: tuple[int, int] | None = None
    multiprocessors: int = 0


CARDS = {
    card.name: card
    for card in (
        Card("h100", 81_079 * MIB, 989e12, 3.35e12, (9, 0), 132),
        Card("h200", 143_156 * MIB, 989e12, 4.8e12, (9, 0), 132),
        Card("b200", 182_631 * MIB, 2250e12, 8e12, (10, 0), 148),
        Card("a100", 81_038 * MIB, 312e12, 2e12, (8, 0), 108),
        Card("rtx4090", 24_080 * MIB, 165e12, 1e12, (8, 9), 128),
        Card("l40s", 45_458 * MIB, 362e12, 0.864e12, (8, 9), 142),
    )
}
STAND_IN = CARDS["rtx4090"]  # the slowest


def listed_card(name: str) -> Card | None:
    """Match whole words, as in `NVIDIA A100-SXM4-40GB` and `GeForce-RTX-4090`. An RTX A1000 is no A100."""
    words = re.findall("[a-z0-9]+", name.lower())
    return next((CARDS[word] for word in (*words, *map("".join, pairwise(words))) if word in CARDS), None)


def card_of(name: str, memory: float, gpu: Gpu | None = None) -> tuple[Card, str | None]:
    """Return the card, and what is assumed of it if its rates are not listed. `gpu` is what CUDA says of it."""
    if listed := listed_card(name):
        return replace(listed, memory=memory), None
    assumed = f"The rates of this GPU ({name}) are not listed, so its hours are by those of the"
    if gpu is None:
        return Card(name, memory, STAND_IN.flops, STAND_IN.bandwidth), f"{assumed} {STAND_IN.name}."
    like = next((card for card in CARDS.values() if card.capability == gpu.capability), STAND_IN)
    scale = gpu.multiprocessors / like.multiprocessors
    card = Card(name, memory, scale * like.flops, scale * like.bandwidth, gpu.capability, gpu.multiprocessors)
    return card, f"{assumed} {like.name}, scaled from {like.multiprocessors} multiprocessors to {gpu.multiprocessors}."
