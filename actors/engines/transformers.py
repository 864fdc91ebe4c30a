"""The target in Transformers, with blockdraft's own decoder."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from actors.capture_buffer import CaptureBuffer
from actors.engines.protocol import Draft, EngineSetup
from actors.runtime.hardware import Hardware
from pipeline.blocks import Ints
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.serving.folder import read_drafter
from pipeline.serving.pair import Pair
from pipeline.target.model import TargetModel, check_loadable
from pipeline.target.spec import TargetSpec


class TransformersEngine:
    is_server: ClassVar[bool] = False

    def __init__(self, setup: EngineSetup, hardware: Hardware) -> None:
        self._setup = setup
        self._where = hardware.claim()
        self._pulse = hardware.pulse
        with self._pulse.loading():
            self._model = TargetModel(setup.target, *self._where)
        self._draft: Draft | None = None
        self._drafter: Drafter | None = None
        self._submitted: dict[DecodeOptions, dict[str, Request]] = {}
        self._passes = self._answer_submitted()

    @staticmethod
    def check_installation(for_capture: bool) -> str | None:
        return None  # Transformers comes with blockdraft

    @staticmethod
    def check_target(target: TargetSpec, drafter: DrafterConfig | None) -> None:
        check_loadable(target)

    @staticmethod
    def refusal(pair: Pair) -> str | None:
        return None

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model, self._pulse.beat)

    def capture(self, samples: dict[int, Ints], buffer: CaptureBuffer) -> None:
        # One pass each: no padding, and a sample's states do not depend on its neighbours.
        for start, sample in samples.items():
            buffer.write(start, *self._model.capture(sample, self._setup.taps))

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        # The run ends by decoding, and that must not be where it fails.
        self._decoder  # noqa: B018
        logits = self._model.own_logits(input_ids).cpu()
        return logits, torch.arange(logits.shape[1]).expand_as(logits)

    def load(self, draft: Draft | None) -> None:
        if draft is None:
            self._drafter = None
        elif draft != self._draft:
            drafter = read_drafter(draft.path, self._setup.target, proposals=draft.proposals, commit=draft.commit)
            self._drafter = drafter.to(*self._where)
        self._draft = draft

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        return self._decoder.decode(requests, options, self._drafter)

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        self._submitted.setdefault(options, {})[key] = request

    def collect(self) -> dict[str, Generation]:
        return next(self._passes)

    def _answer_submitted(self) -> Iterator[dict[str, Generation]]:
        """A batch's caches are sized for its requests, so those submitted meanwhile wait for the next."""
        while True:
            options, requests = self._submitted.popitem()
            keys = list(requests)
            for ended in self._decoder.passes(list(requests.values()), options, self._drafter):
                yield {keys[index]: generation for index, generation in ended.items()}

    def close(self) -> None:
        """Do nothing: the model goes with the process."""
