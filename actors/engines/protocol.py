"""What a target worker needs from the engine that runs the target."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from actors.capture_buffer import CaptureBuffer
from actors.engines.budget import Demand, Use
from actors.runtime.hardware import Hardware
from pipeline.blocks import Crop, Ints
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.shapes import parameter_count
from pipeline.target.size import TargetSize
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
    drafter: DrafterConfig | None = None  # being trained. The method that will serve it decides what a tap is.
    longest: int = 1  # the tokens of the longest sample, or prompt with its answer
    measures: bool = False  # whether plain decoding is compared with a drafter's
    size: TargetSize | None = None  # only on GPUs

    def demand(self, use: Use, hardware: Hardware, drafter: DrafterConfig | None) -> Demand:
        """Say what is asked of the calling actor's own GPUs."""
        assert self.size is not None
        return Demand(
            use=use,
            target=self.target,
            size=self.size,
            card_bytes=torch.cuda.get_device_properties(0).total_memory,
            requests=self.capture_requests if use == "capture" else self.decode_requests,
            longest=self.longest,
            itemsize=getattr(torch, hardware.dtype).itemsize,
            ways=self.tensor_parallel,
            options=self.options,
            drafter=drafter,
            drafter_parameters=parameter_count(drafter) if drafter else 0,
            beside_trainer=self.shares_gpu and use == "capture",
        )


@dataclass(frozen=True)
class Draft:
    path: str
    proposals: int | None = None  # for a folder that leaves its block size out
    commit: str | None = None  # on the Hub


Purpose = Literal["capture", "plain"] | Draft  # the last two generate, without a drafter and with one


class Engine(Protocol):
    """An engine is started for one purpose, and only that purpose's methods are called."""

    @classmethod
    def starter(cls: Any, setup: EngineSetup, hardware: Hardware) -> Callable[[Purpose], "Engine"]:
        """Return the function that starts an engine. It may hold what one engine can leave to the next."""
        return partial(cls, setup, hardware)

    def capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> None:
        """Write each sample's kept states into the buffer, from the row that is its key on."""

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        """Return the target's own logits or log-probabilities [n, m] after the first n tokens, and their ids."""

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        """Answer in order, with `options.batch_size` requests running for as long as there are that many."""

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        """Add a request to those under way."""

    def collect(self) -> dict[str, Generation]:
        """Go on with the submitted requests for a moment, and return those that are answered, if any are."""

    def forget(self) -> None:
        """Drop the requests under way. Only our own decoder is timed here: a serving engine is timed as a server."""
        raise NotImplementedError

    def close(self) -> None: ...
