"""The actor that owns one copy of the target."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from actors.capture import Capture
from actors.engine import Draft, Engine, EngineSetup
from actors.placement import Hardware
from pipeline.blocks import Row
from pipeline.data.answering import Question, answer
from pipeline.data.chat import ChatFormat
from pipeline.data.feature_cache import FeatureCache
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.target.first_layers import first_layer_states
from pipeline.target.probe import check_logits, check_taps, probe_tokens
from pipeline.target.vocabulary import load_vocabulary


@dataclass(frozen=True)
class CacheSetup:
    folder: Path
    budget_bytes: int
    target_fingerprint: str


@dataclass(frozen=True)
class Receipt:
    """What the driver learns of a capture without fetching it."""

    finite: bool
    cached_samples: int


def _finite(states: list[Tensor]) -> bool:
    return all(bound.isfinite() for part in states for bound in part.aminmax())  # NaN passes through min and max


class Capturer:
    def __init__(
        self,
        hardware: Hardware,
        setup: EngineSetup,
        cache: CacheSetup | None = None,
        template_options: dict[str, Any] | None = None,
    ) -> None:
        self._hardware, self._setup, self._template_options = hardware, setup, template_options
        hardware.claim()
        identity = (setup.taps, hardware.dtype, setup.name)
        self._cache = cache and FeatureCache(cache.folder, cache.budget_bytes, cache.target_fingerprint, *identity)

    @cached_property
    def _engine(self) -> Engine:
        if self._setup.name == "sglang":
            from actors.sglang_engine import SGLangEngine

            return SGLangEngine(self._setup, self._hardware)
        from actors.transformers_engine import TransformersEngine

        return TransformersEngine(self._setup, self._hardware)

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._setup.target, self._template_options)

    def check_capture(self) -> None:
        """Refuse an engine whose captures are not the target's states."""
        target = self._setup.target
        taps = self._setup.taps
        dtype = getattr(torch, self._hardware.dtype)
        input_ids = probe_tokens(target)
        features, final_hidden = (states.cpu() for states in self._engine.capture([input_ids])[0])

        reference = first_layer_states(target, input_ids, layers=taps[0] + 2, dtype=dtype)
        check_taps(features, taps, reference, self._setup.name)

        scores, ids = self._engine.own_scores(input_ids)
        rebuilt = load_vocabulary(target, torch.device("cpu"), torch.float32).teacher_logits(final_hidden.float())
        check_logits(rebuilt[: len(ids)].gather(1, ids), scores, dtype, "The teacher rebuilt from a capture")

    def capture(self, row: Row) -> tuple[Receipt, Capture]:
        """The states are returned, not put, so that they belong to the driver and outlive this actor."""
        setup, samples, dtype = self._setup, row.samples(), getattr(torch, self._hardware.dtype)
        features = torch.empty(len(row.input_ids), len(setup.taps), setup.target.hidden_size, dtype=dtype)
        final_hidden = torch.empty_like(features[:, 0], memory_format=torch.contiguous_format)
        places = [[features[span], final_hidden[span]] for span in map(slice, row.offsets[:-1], row.offsets[1:])]
        missing = [i for i, sample in enumerate(samples) if not (self._cache and self._cache.get(sample, places[i]))]
        cached = len(samples) - len(missing)
        for _ in range(2):  # a capture that is not finite is redone once
            captured = self._engine.capture([samples[i] for i in missing]) if missing else []
            for index, states in zip(list(missing), captured, strict=True):
                for place, part in zip(places[index], states, strict=True):
                    place.copy_(part)
                if _finite(list(states)):
                    missing.remove(index)
                    if self._cache:
                        self._cache.put(samples[index], places[index])
        return Receipt(not missing, cached), Capture.of(features, final_hidden)

    def generate(
        self, requests: list[Request], options: DecodeOptions, draft: Draft | None
    ) -> tuple[list[Generation], float]:
        """The generations, and the seconds that they took once the engine was ready."""
        self._engine.load(draft)
        start = time.perf_counter()
        return self._engine.generate(requests, options), time.perf_counter() - start

    def answer(
        self, questions: list[Question], options: DecodeOptions, seed: int, max_prompt: int
    ) -> list[dict[str, Any]]:
        return answer(
            questions, self._chat, lambda requests: self.generate(requests, options, None)[0], seed, max_prompt
        )

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.close()
