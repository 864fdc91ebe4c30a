"""What a capture actor needs from the engine that runs the target."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from pipeline.blocks import Ints
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class EngineSetup:
    target: TargetSpec
    name: str  # "transformers" or "sglang"
    taps: tuple[int, ...] = ()
    tensor_parallel: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # passed to SGLang
    # The most requests that we run at once. An engine sets memory aside for each, and a hybrid target needs much.
    capture_requests: int = 1
    decode_requests: int = 1


@dataclass(frozen=True)
class Draft:
    path: str
    proposals: int | None = None  # for a folder that leaves its block size out


class Engine(Protocol):
    def capture(self, samples: list[Ints]) -> list[tuple[Tensor, Tensor]]:
        """For each sample, features [T, taps, H] and final hidden states [T, H]."""

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        """The target's own logits or log-probabilities [n, m] after the first n tokens, and the ids they are for."""

    def load(self, draft: Draft | None) -> None:
        """Get ready to generate, with this drafter or without one."""

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]: ...

    def close(self) -> None: ...
