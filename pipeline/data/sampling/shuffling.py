"""Random orders that are the same in every version. NumPy's generators may change, and a resumed run must not."""

import numpy as np

from pipeline.blocks import Ints


def scrambled(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's output function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(count: int, *seeds: int) -> Ints:
    key = np.zeros(1, np.uint64)
    for seed in seeds:
        key = scrambled(key ^ np.uint64(seed))
    return np.argsort(scrambled(key + np.arange(count, dtype=np.uint64)))
