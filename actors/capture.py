"""Some samples' hidden states, in the form that crosses Ray's object store."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Receipt:
    """What the driver learns of a capture without fetching it."""

    target_tokens: int = 0  # that the target computed for it
    cached: frozenset[int] = frozenset()  # of its samples, by their places
    not_finite: frozenset[int] = frozenset()

    @property
    def finite(self) -> bool:
        return not self.not_finite


@dataclass(frozen=True)
class Capture:
    """NumPy arrays, which Ray maps into the reader without a copy. NumPy has no bf16, so that travels as int16."""

    features: np.ndarray  # [T, taps, H]
    final_hidden: np.ndarray  # [T, H]

    @classmethod
    def of(cls, features: Tensor, final_hidden: Tensor) -> "Capture":
        return cls(_as_array(features), _as_array(final_hidden))

    def tensors(self) -> list[Tensor]:
        """Return views of the store's memory, which must not be written to."""
        with warnings.catch_warnings(action="ignore"):  # torch warns of exactly that
            tensors = [torch.from_numpy(array) for array in (self.features, self.final_hidden)]
        return [tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor for tensor in tensors]


def _as_array(states: Tensor) -> np.ndarray:
    if states.dtype == torch.bfloat16:
        states = states.view(torch.int16)
    return states.numpy()
