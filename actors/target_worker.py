"""The actor that owns one copy of the target."""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from actors.capture import Capture, Receipt
from actors.engines.protocol import Draft, Engine, EngineSetup
from actors.engines.registry import ENGINES
from actors.runtime.hardware import Hardware
from pipeline.blocks import Ints, MicroBatch
from pipeline.data.chat.answering import Question, answer
from pipeline.data.chat.template import ChatFormat
from pipeline.data.feature_cache import FeatureCache
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.errors import first_line
from pipeline.target.first_layers import first_layer_states
from pipeline.target.probe import check_logits, check_taps, probe_tokens
from pipeline.target.vocabulary import load_vocabulary

Wanted = tuple[Ints, list[Tensor]]  # a sample, and the places for its features and final hidden states


@dataclass(frozen=True)
class CacheSetup:
    folder: Path
    budget_bytes: int
    target_fingerprint: str


def _is_finite(states: Tensor) -> bool:
    lowest, highest = states.aminmax()  # NaN passes through both
    return bool(lowest.isfinite() and highest.isfinite())


class TargetWorker:
    def __init__(
        self,
        hardware: Hardware,
        setup: EngineSetup,
        cache: CacheSetup | None = None,
        template_options: dict[str, Any] | None = None,
        date: str | None = None,
    ) -> None:
        self._hardware = hardware
        self._setup = setup
        self._template_options = template_options
        self._date = date
        _, self._dtype = hardware.claim()
        self._cache = None
        if cache is not None:
            identity = (cache.target_fingerprint, setup.taps, hardware.dtype, setup.name)
            self._cache = FeatureCache(cache.folder, cache.budget_bytes, *identity)

    @cached_property
    def _engine(self) -> Engine:
        return ENGINES[self._setup.name](self._setup, self._hardware)

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._setup.target, self._template_options, self._date)

    def check_capture(self) -> str | None:
        """Refuse an engine whose captures are not the target's states. Return a warning if that is not fully known."""
        target = self._setup.target
        taps = self._setup.taps
        input_ids = probe_tokens(target)
        ((features, final_hidden),) = self._engine.capture([input_ids])

        warning = None
        try:
            reference = first_layer_states(target, input_ids, layers=taps[0] + 2, dtype=self._dtype)
        except Exception as error:  # a serving engine may know a model that Transformers does not
            reference = None
            warning = (
                f"The taps were not compared with Transformers', which cannot run the target ({first_line(error)})."
            )
        check_taps(features.cpu(), taps, reference, self._setup.name, quantised=bool(target.quantisation))

        scores, ids = self._engine.own_scores(input_ids)
        vocabulary = load_vocabulary(target, torch.device("cpu"), torch.float32)
        rebuilt = vocabulary.teacher_logits(final_hidden.cpu().float())
        check_logits(rebuilt[: len(ids)].gather(1, ids), scores, self._dtype, "The teacher rebuilt from a capture")
        return warning

    def capture(self, batch: MicroBatch) -> tuple[Receipt, Capture]:
        """Return the states. If they were put into the store, they would belong to this actor and die with it."""
        tokens = len(batch.input_ids)
        hidden_size = self._setup.target.hidden_size
        features = torch.empty(tokens, len(self._setup.taps), hidden_size, dtype=self._dtype)
        final_hidden = torch.empty(tokens, hidden_size, dtype=self._dtype)
        wanted = [
            (batch.input_ids[start:stop], [features[start:stop], final_hidden[start:stop]])
            for start, stop in pairwise(batch.offsets)
        ]
        missing = [
            (sample, places) for sample, places in wanted if not (self._cache and self._cache.get(sample, places))
        ]
        not_finite = self._capture_into(missing)
        not_finite = self._capture_into(not_finite)  # they get a second try
        receipt = Receipt(finite=not not_finite, cached_samples=len(wanted) - len(missing))
        return receipt, Capture.of(features, final_hidden)

    def generate(
        self, requests: list[Request], options: DecodeOptions, draft: Draft | None
    ) -> tuple[list[Generation], float]:
        """Return the generations, and the seconds that they took once the engine was ready."""
        self._engine.load(draft)
        start = time.perf_counter()
        return self._engine.generate(requests, options), time.perf_counter() - start

    def answer(
        self, questions: list[Question], options: DecodeOptions, seed: int, max_prompt: int
    ) -> dict[str, dict[str, Any]]:
        """Return each question's record, by its key."""
        self._engine.load(None)
        records = answer(questions, self._chat, partial(self._engine.generate, options=options), seed, max_prompt)
        return {question.key: record for question, record in zip(questions, records, strict=True)}

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.close()

    def _capture_into(self, wanted: list[Wanted]) -> list[Wanted]:
        """Fill each sample's places, and return those whose states are not finite."""
        if not wanted:
            return []
        not_finite = []
        captured = self._engine.capture([sample for sample, _ in wanted])
        for (sample, places), states in zip(wanted, captured, strict=True):
            for place, part in zip(places, states, strict=True):
                place.copy_(part)
            if not all(_is_finite(part) for part in states):
                not_finite.append((sample, places))
            elif self._cache:
                self._cache.put(sample, places)
        return not_finite
