"""The target in Transformers, with blockdraft's own decoder."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from actors.capture_buffer import CaptureBuffer
from actors.engines.protocol import Draft, Engine, EngineSetup, Purpose
from actors.runtime.hardware import Hardware
from pipeline.blocks import Crop, Ints
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.backbone import Drafter
from pipeline.serving.folder import read_drafter
from pipeline.target.model import TargetModel


class TransformersEngine(Engine):
    @classmethod
    def starter(cls, setup: EngineSetup, hardware: Hardware) -> Callable[[Purpose], Engine]:
        """Load the target once, for every purpose."""
        with hardware.pulse.loading():
            model = TargetModel(setup.target, *hardware.claim())
        return partial(cls, setup, hardware, model, cache(partial(Decoder, model, hardware.pulse.beat)))

    def __init__(
        self, setup: EngineSetup, hardware: Hardware, model: TargetModel, decoder: Callable[[], Decoder], use: Purpose
    ) -> None:
        self._setup = setup
        self._model = model
        self._decoder = decoder
        self._drafter: Drafter | None = None
        if isinstance(use, Draft):
            drafter = read_drafter(use.path, setup.target, proposals=use.proposals, commit=use.commit)
            self._drafter = drafter.to(torch.device(hardware.device), getattr(torch, hardware.dtype))
        self._submitted: dict[DecodeOptions, tuple[list[str], deque[Request]]] = {}
        self._passes = self._answer_submitted()

    def capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> None:
        # One pass each: no padding, and a sample's states do not depend on its neighbours.
        for start, crop in samples.items():
            buffer.write(start, *self._model.capture(crop.input_ids, self._setup.taps, crop.positions()))

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        self._decoder()  # the run ends by decoding, and that must not be where it fails
        logits = self._model.own_logits(input_ids).cpu()
        return logits, torch.arange(logits.shape[1]).expand_as(logits)

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        return self._decoder().decode(requests, options, self._drafter)

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        keys, waiting = self._submitted.setdefault(options, ([], deque()))
        keys.append(key)
        waiting.append(request)

    def collect(self) -> dict[str, Generation]:
        return next(self._passes)

    def forget(self) -> None:
        self._submitted.clear()
        self._passes = self._answer_submitted()

    def _answer_submitted(self) -> Iterator[dict[str, Generation]]:
        """A request joins the running batch if it has the same options."""
        while True:
            options, (keys, waiting) = next(iter(self._submitted.items()))
            for ended in self._decoder().passes(waiting, options, self._drafter):
                yield {keys[index]: generation for index, generation in ended.items()}
            del self._submitted[options]

    def close(self) -> None:
        self._drafter = None  # the target stays for the next engine
        self.forget()
        torch.cuda.empty_cache()  # a trainer on the same GPU needs what the decoder's caches took
