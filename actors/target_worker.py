"""The actor that owns one copy of the target."""

import pkgutil
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from actors.capture import Capture, Receipt
from actors.capture_buffer import CaptureBuffer
from actors.capturing import Capturing
from actors.engines.budget import shortfall
from actors.engines.protocol import Draft, Engine, EngineSetup, Purpose
from actors.engines.registry import ENGINES, SERVERS, serving_budget
from actors.engines.trials import Trial, Visit, run_trial
from actors.runtime.hardware import Hardware
from pipeline.blocks import Crop, Ints
from pipeline.data.chat.answering import Question
from pipeline.data.chat.dialogues import Dialogues, Records
from pipeline.data.chat.template import ChatFormat
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.data.feature_cache import FeatureCache
from pipeline.data.sampling.feeds import Bundle
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, in_one_line, require
from pipeline.serving.pair import ServingBudget
from pipeline.target.first_layers import NoReference, first_layer_states, room_for_a_layer
from pipeline.target.probe import check_logits, check_taps, probe_tokens
from pipeline.target.vocabulary import load_vocabulary

ROUND_SECONDS = 0.25  # `answer` gathers for at least this long, so that the driver is not called for every record
ROUNDING_OPTIONS = {"quantization", "kv_cache_dtype"}  # with which an engine quantises a plain target


@dataclass(frozen=True)
class CacheSetup:
    folder: Path
    budget_bytes: int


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
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # by which an engine ends its own processes
        self._thinking = ThinkingFinder(setup.target, template_options)
        self._running: dict[Purpose, Engine] = {}  # never more than one
        self._cache = None
        if cache is not None:
            identity = (setup.target.fingerprint, setup.taps, hardware.dtype, setup.name)
            self._cache = FeatureCache(cache.folder, cache.budget_bytes, *identity)

    @cached_property
    def _start_engine(self) -> Callable[[Purpose], Engine]:
        description = ENGINES[self._setup.name]
        description.check_installation(for_capture=bool(self._setup.taps))
        return pkgutil.resolve_name(str(description.runner)).starter(self._setup, self._hardware)

    def _engine(self, purpose: Purpose) -> Engine:
        """Return an engine for this purpose. It takes the place of any other, since each wants the whole GPU."""
        if purpose not in self._running:
            self._close_engine()
            self._running[purpose] = self._start_engine(purpose)
        return self._running[purpose]

    def _close_engine(self) -> None:
        if self._running:
            _, engine = self._running.popitem()
            engine.close()

    @cached_property
    def _capturing(self) -> Capturing:
        setup = self._setup
        layout = (len(setup.taps), setup.target.hidden_size, self._hardware.dtype)
        return Capturing(self._engine("capture"), *layout, self._cache, self._hardware.pulse)

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._setup.target, self._template_options, self._date)

    @cached_property
    def _dialogues(self) -> Dialogues:
        return Dialogues(self._chat, self._thinking)

    def check_installation(self) -> str | None:
        return ENGINES[self._setup.name].check_installation(for_capture=bool(self._setup.taps))

    def check_serving(self) -> None:
        """Refuse now an engine that would have no room for the drafter once that is trained."""
        engine = ENGINES[self._setup.name]
        demand = self._setup.demand("serve", self._hardware, self._setup.drafter)
        reason = shortfall(engine.title, engine.budget(demand), demand)
        require(
            reason is None,
            f"The drafter could not be measured. {reason} Raise target.tensor_parallel, lower drafter.layers or "
            "data.max_length, or set eval.prompts=0.",
        )

    def serving_budget(self, drafter: DrafterConfig) -> ServingBudget:
        setup, hardware = self._setup, self._hardware
        gpu = None
        if hardware.device == "cuda":
            gpu = torch.cuda.get_device_properties(0).name, setup.demand("serve", hardware, drafter)
        requests, ways = setup.decode_requests, setup.tensor_parallel
        return serving_budget(setup.name, setup.options, dtype=hardware.dtype, requests=requests, ways=ways, gpu=gpu)

    def check_capture(self) -> str | None:
        """Refuse an engine whose captures are not the target's states. Return a warning if that is not fully known."""
        target = self._setup.target
        taps = self._setup.taps
        engine = self._engine("capture")
        input_ids = probe_tokens(target)
        with closing(CaptureBuffer.new(len(input_ids), len(taps), target.hidden_size, self._hardware.dtype)) as buffer:
            engine.capture({0: Crop.whole(input_ids)}, buffer)
        warning = self._compare_taps(input_ids, buffer.features)

        scores, ids = engine.own_scores(input_ids)
        vocabulary = load_vocabulary(target, torch.device("cpu"), torch.float32)
        rebuilt = vocabulary.teacher_logits(buffer.final_hidden.float())
        check_logits(
            rebuilt[: len(ids)].gather(1, ids), scores, self._dtype, "The head, applied to the engine's states,"
        )
        return warning

    def _compare_taps(self, input_ids: Ints, features: torch.Tensor) -> str | None:
        setup = self._setup
        pulse = self._hardware.pulse
        reference = None
        reason = "a layer is too large for the free memory"
        try:
            with pulse.loading():
                layers = setup.taps[-1] + 2
                reference = first_layer_states(
                    setup.target, input_ids, layers, self._dtype, room_for_a_layer(), pulse.beat
                )
        except NoReference as error:
            reason = str(error)
        except UserError:
            raise
        except Exception as error:  # whatever Transformers raises
            traceback.print_exc()
            raise UserError(
                f"The start-up check failed while it ran the target in Transformers ({in_one_line(error)}). "
                "Check the target's files and the host's memory. The traceback is in the run's logs/."
            ) from error
        quantised = bool(setup.target.quantisation or ROUNDING_OPTIONS & setup.options.keys())
        left = check_taps(features, setup.taps, reference, setup.name, quantised)
        if not left:
            return None
        which = "The taps were" if len(left) == len(setup.taps) else f"The taps from layer {left[0]} on were"
        return f"{which} not compared with Transformers', which could not run the target ({reason})."

    def begin_capture(self, bundle: Bundle) -> None:
        self._capturing.engine = self._engine("capture")
        self._capturing.begin(bundle)

    def finish_capture(self) -> tuple[Receipt, Capture]:
        """Return the states. If they were put into the store, they would belong to this actor and die with it."""
        return self._capturing.finish()

    def capture(self, bundle: Bundle) -> tuple[Receipt, Capture]:
        self.begin_capture(bundle)
        return self.finish_capture()

    def generate(
        self, requests: list[Request], options: DecodeOptions, draft: Draft | None
    ) -> tuple[list[Generation], float]:
        """Return the generations, and the seconds that they took once the engine was ready."""
        engine = self._engine(draft or "plain")
        requests = [self._thinking.marked(request) for request in requests]
        start = time.perf_counter()
        return engine.generate(requests, options), time.perf_counter() - start

    def time(self, draft: Draft | None, trials: list[Trial], options: DecodeOptions) -> Visit:
        engine = self._engine(draft or "plain")
        return Visit({one.load: run_trial(engine, one.mapped(self._thinking.marked), options) for one in trials}, {})

    def usable_version(self, name: str) -> str:
        """Return the engine's installed version, or an empty text if it is absent or too old."""
        try:
            SERVERS[name].check_installation(for_capture=False)
        except UserError:
            return ""
        return SERVERS[name].installed_version()

    def hardware_name(self) -> str:
        if self._hardware.device == "cuda":
            return f"{self._setup.tensor_parallel} x {torch.cuda.get_device_name()}"
        threads = self._hardware.threads
        return f"{torch.cpu.get_capabilities()['cpu_name']}, {threads} thread{'s' * (threads > 1)}"

    def answer(self, questions: list[Question], options: DecodeOptions, seed: int, longest: int) -> Records:
        """Go on with these questions, and return the records of some that are done, by their keys.

        The caller repeats those that are still open, so an actor that takes a dead one's place needs nothing else.
        """
        engine = self._engine("plain")
        for question in questions:
            self._dialogues.begin(engine, question, options, seed, longest)
        records: Records = {}
        deadline = time.monotonic() + ROUND_SECONDS
        # Half of the questions wait in the engine's queue. Return before that runs dry.
        enough = max(1, options.batch_size // 2)
        while self._dialogues and len(records) < enough and not (records and time.monotonic() > deadline):
            records |= self._dialogues.advance(engine, options)
        return records

    def close(self) -> None:
        if "_capturing" in vars(self):
            self._capturing.close()
        self._close_engine()
