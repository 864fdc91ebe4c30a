"""What a target worker needs from the engine that runs the target."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from actors.capture_buffer import CaptureBuffer
from actors.runtime.hardware import Hardware
from pipeline.blocks import Ints
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.config import DrafterConfig
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class EngineSetup:
    target: TargetSpec
    name: str  # in the registry
    taps: tuple[int, ...] = ()
    tensor_parallel: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # the user's, passed on as they are
    shares_gpu: bool = False  # with a trainer
    # The most requests that we run at once. An engine sets memory aside for each, and a hybrid target needs much.
    capture_requests: int = 1
    decode_requests: int = 1
    worker: str | None = None  # the speculative algorithm that will serve the drafter, and so decides what a tap is


@dataclass(frozen=True)
class Draft:
    path: str
    proposals: int | None = None  # for a folder that leaves its block size out
    commit: str | None = None  # on the Hub


class Engine(Protocol):
    # A serving engine takes options and several GPUs, and decodes by itself. Any other uses our decoder.
    is_server: ClassVar[bool]

    def __init__(self, setup: EngineSetup, hardware: Hardware) -> None: ...

    @staticmethod
    def check_installation(for_capture: bool) -> str | None:
        """Refuse to go on where this machine lacks what the engine needs. Return any warning."""

    @staticmethod
    def check_target(target: TargetSpec, drafter: DrafterConfig | None) -> None:
        """Refuse, without loading anything, a target that the engine cannot run, or cannot tap for this drafter."""

    @staticmethod
    def refusal(pair: Pair) -> str | None:
        """Say why the engine cannot decode with this drafter as it was trained, if it cannot."""

    def capture(self, samples: dict[int, Ints], buffer: CaptureBuffer) -> None:
        """Write each sample's states into the buffer, from the token that is its key on."""

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        """Return the target's own logits or log-probabilities [n, m] after the first n tokens, and their ids."""

    def load(self, draft: Draft | None) -> None:
        """Get ready to generate, with this drafter or without one."""

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        """Answer in order, with `options.batch_size` requests running for as long as there are that many."""

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        """Add a request to those under way."""

    def collect(self) -> dict[str, Generation]:
        """Go on with the submitted requests for a moment, and return those that are answered, if any are."""

    def close(self) -> None: ...
