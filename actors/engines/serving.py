"""What the serving engines share: their start for one purpose, their errors, and a steady load of requests."""

import os
import tempfile
import traceback
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from actors.engines.budget import Use
from actors.engines.description import Description
from actors.engines.destinations import OWNER
from actors.engines.protocol import Draft, Engine, EngineSetup, Purpose
from actors.engines.watch import Watch
from actors.runtime.environment import environment
from actors.runtime.hardware import Hardware
from actors.runtime.killing import kill_children
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import StartFailed, UserError, first_line, in_one_line, require
from pipeline.serving.folder import drafter_folder, is_our_export, read_drafter, write_drafter
from pipeline.serving.pair import Pair


class ServingEngine(Engine):
    description: Description
    reads_exports_in_place = False
    _watch: Watch
    _longest: int  # the tokens that a request may have, as the started engine says
    _refusals: tuple[type[Exception], ...] = (ValueError,)  # what it raises at a bad request

    def __init__(self, setup: EngineSetup, hardware: Hardware, purpose: Purpose) -> None:
        self._setup = setup
        self._hardware = hardware
        self._served: DrafterConfig | None = None
        if isinstance(purpose, Draft):
            self._start_drafting(purpose)
        elif purpose == "capture":
            with environment({OWNER: str(os.getpid())}):
                self._start_capturing()
            self._check_room(setup.longest, "the longest sample has")
        else:
            self._start(self._memory("baseline" if setup.measures else "answer"))

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        done: dict[str, Generation] = {}
        waiting = iter(enumerate(requests))
        under_way = 0
        while len(done) < len(requests):
            for index, request in islice(waiting, options.batch_size - under_way):
                self.submit(str(index), request, options)
                under_way += 1
            answered = self.collect()
            under_way -= len(answered)
            done |= answered
        return [done[str(index)] for index in range(len(requests))]

    @abstractmethod
    def _start(self, arguments: dict[str, Any]) -> None:
        """Start the engine and its watch, with these arguments beside those that every purpose needs."""

    @abstractmethod
    def _start_capturing(self) -> None: ...

    def _memory(self, use: Use) -> dict[str, Any]:
        """Return the arguments that share a GPU's memory out."""
        if self._hardware.device != "cuda":
            return {}
        demand = self._setup.demand(use, self._hardware, self._served or self._setup.drafter)
        return self.description.budget(demand).arguments

    def _longest_answer(self, request: Request, options: DecodeOptions) -> int:
        """An engine would cut an answer that outgrows its cache, without a word."""
        tokens = request.longest_answer(options)
        self._check_room(len(request.input_ids) + tokens, "a prompt with its answer may have")
        return tokens

    def _check_room(self, tokens: int, what: str) -> None:
        require(
            tokens <= self._longest,
            f"{self.description.title} has room for {self._longest:,} tokens in a request, and {what} {tokens:,}. "
            "Lower data.max_length or decode.max_new_tokens, or give it more memory by target.tensor_parallel or "
            "target.options.",
        )

    def _start_drafting(self, draft: Draft) -> None:
        drafter = read_drafter(draft.path, self._setup.target, proposals=draft.proposals, commit=draft.commit)
        self._served = drafter.config
        folder = drafter_folder(draft.path, "draft", draft.commit)
        with tempfile.TemporaryDirectory() as scratch:
            if not (self.reads_exports_in_place and is_our_export(folder)):
                folder = Path(scratch)  # in our form: engines misread some dialects without a word
                write_drafter(folder, drafter, getattr(torch, self._hardware.dtype))
            pair = Pair.of_target(drafter.config, self._setup.target)
            self._start({**self._memory("serve"), **self.description.launch(pair, str(folder)).arguments})

    def _accepted_counts(self, histogram: list[int]) -> list[int]:
        """Give the engine's count of rounds an entry for every number of accepted proposals."""
        return [*histogram, *[0] * (self._served.proposals + 1 - len(histogram))] if self._served else []

    @contextmanager
    def _starting(self) -> Iterator[str]:
        """Yield the target's folder. Turn whatever the engine raises into one message, and end what it leaves."""
        log = self._hardware.log
        with self._hardware.pulse.loading(), self._setup.target.loading() as folder:
            offset = log.size()
            try:
                yield str(folder)
            except Exception as error:  # whatever the engine, its kernels or the target's code raise
                cause = in_one_line(error)
                if isinstance(error, ChildProcessError | RuntimeError):
                    cause = log.first_cause(offset) or cause
                traceback.print_exc()
                kill_children()
                raise StartFailed(
                    f"{self.description.title} could not start ({cause}). Check target.options and "
                    f"target.tensor_parallel. The rest of its output is in {log.file}."
                ) from error
            finally:
                log.hide_secrets()

    @contextmanager
    def _asking(self, what: str, cure: str) -> Iterator[None]:
        with self._watch.asking():
            try:
                yield
            except self._refusals as error:
                raise UserError(f"{self.description.title} refused {what} ({first_line(error)}). {cure}") from error
