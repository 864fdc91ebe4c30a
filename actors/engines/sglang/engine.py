"""The target in stock SGLang: for capture, for plain generation, and for serving a drafter."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from actors.capture_buffer import UNWRITTEN, CaptureBuffer
from actors.engines.destinations import OWNER, destination
from actors.engines.protocol import Draft, EngineSetup
from actors.engines.rolling import generate_rolling
from actors.engines.sglang.launch import check_installation, free_port, launch
from actors.engines.sglang.switches import capture_algorithm, check_can_tap
from actors.engines.watch import Watch
from actors.runtime.environment import environment
from actors.runtime.hardware import Hardware
from pipeline.blocks import Ints
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, first_line, require
from pipeline.serving.folder import drafter_folder, is_our_export, read_drafter, write_drafter
from pipeline.serving.pair import Pair
from pipeline.serving.sglang import MODEL_PACKAGE, needs_model_package, refusal
from pipeline.target.spec import TargetSpec

CAPTURE = "capture"
WAIT_SECONDS = 0.25
# SGLang fills a share of whatever is free when it starts. Beside a trainer, a count of tokens has to bound it instead.
SHARED_GPU_OPTIONS = {"mem_fraction_static": 0.9, "max_total_tokens": 32_768}


class SGLangEngine:
    """Capturing, plain generation and each drafter need an engine of their own, so one replaces another on demand."""

    is_server: ClassVar[bool] = True
    _watch: Watch  # of the engine that runs

    def __init__(self, setup: EngineSetup, hardware: Hardware) -> None:
        check_installation(for_capture=bool(setup.taps))
        self._setup = setup
        self._hardware = hardware
        self._engine: Any = None
        self._proposals = 0  # of the drafter being served
        self._under_way: dict[asyncio.Task[Any], str] = {}
        self._purpose: Draft | str | None = None

    @staticmethod
    def check_installation(for_capture: bool) -> str | None:
        return check_installation(for_capture)

    @staticmethod
    def check_target(target: TargetSpec, drafter: DrafterConfig | None) -> None:
        if drafter is not None:
            check_can_tap(target, drafter)

    @staticmethod
    def refusal(pair: Pair) -> str | None:
        return refusal(pair)

    def capture(self, samples: dict[int, Ints], buffer: CaptureBuffer) -> None:
        self._run_for_capture()
        with self._asking("a sample", "Lower data.max_length."):
            self._engine.generate(
                input_ids=[sample.tolist() for sample in samples.values()],
                sampling_params={"max_new_tokens": 0},
                rid=[destination(buffer, start) for start in samples],
                return_hidden_states=False,
            )
        for start, sample in samples.items():
            _check_delivered(buffer.status[start : start + len(sample)] != UNWRITTEN)

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        self._run_for_capture()
        with self._asking("a sample", "Check target.options."):
            reply = self._engine.generate(
                input_ids=input_ids.tolist(),
                sampling_params={"max_new_tokens": 0},
                return_logprob=True,
                logprob_start_len=0,
                token_ids_logprob=sorted(set(input_ids.tolist())),
            )
        positions = reply["meta_info"]["input_token_ids_logprobs"][1:]
        scores = torch.tensor([[score for score, *_ in entries] for entries in positions])
        ids = torch.tensor([[token for _, token, *_ in entries] for entries in positions])
        return scores, ids

    def load(self, draft: Draft | None) -> None:
        if self._engine is not None and self._purpose == draft:
            return
        if draft is None:
            self._proposals = 0
            self._start(None, {})
            return
        drafter = read_drafter(draft.path, self._setup.target, proposals=draft.proposals, commit=draft.commit)
        folder = drafter_folder(draft.path, "draft", draft.commit)
        self._proposals = drafter.config.proposals
        with tempfile.TemporaryDirectory() as scratch:
            if not is_our_export(folder):  # SGLang would misread some dialects without a word
                folder = Path(scratch)
                write_drafter(folder, drafter, getattr(torch, self._hardware.dtype))
            arguments = {"speculative_algorithm": drafter.config.worker, "speculative_draft_model_path": str(folder)}
            self._start(draft, arguments, drafter.config)

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        return generate_rolling(self, requests, options)

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        sampling = options.sampling
        parameters = {
            "max_new_tokens": options.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "stop_token_ids": list(self._setup.target.stop_ids),
            **_grammar_parameters(request),
        }
        reply = self._engine.async_generate(input_ids=request.input_ids, sampling_params=parameters)
        self._under_way[self._engine.loop.create_task(reply)] = key

    def collect(self) -> dict[str, Generation]:
        # The scheduler is a process of its own, and goes on while this loop rests.
        heard = self._engine.tokenizer_manager.last_receive_tstamp  # the scheduler reports every 50 tokens
        with self._asking("a request", "Check decode.*."):
            waiting = asyncio.wait(self._under_way, timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            done, _ = self._engine.loop.run_until_complete(waiting)
            replies = {self._under_way.pop(task): task.result() for task in done}
        if self._engine.tokenizer_manager.last_receive_tstamp != heard:
            self._hardware.pulse.beat()
        return {key: _generation(reply, self._proposals) for key, reply in replies.items()}

    def close(self) -> None:
        if self._engine is not None:
            self._watch.stop()
            self._engine.shutdown()
            self._engine = None

    @contextmanager
    def _asking(self, what: str, cure: str) -> Iterator[None]:
        with self._watch.asking():
            try:
                yield
            except ValueError as error:
                raise UserError(f"SGLang refused {what} ({first_line(error)}). {cure}") from error

    def _run_for_capture(self) -> None:
        if self._engine is None or self._purpose != CAPTURE:
            arguments = {
                "enable_return_aux_hidden_states": True,
                # This names the convention for taps. Nothing is drafted.
                "speculative_algorithm": capture_algorithm(self._setup.target, self._setup.worker),
                "return_aux_hidden_state_layer_ids": list(self._setup.taps),
                "disable_radix_cache": True,  # a prefix hit would skip tokens
                "disable_cuda_graph": True,  # nothing is decoded
                "max_running_requests": self._setup.capture_requests,
            }
            with environment({OWNER: str(os.getpid())}):
                self._start(CAPTURE, arguments)

    def _start(
        self, purpose: Draft | str | None, arguments: dict[str, Any], drafter: DrafterConfig | None = None
    ) -> None:
        self.close()
        setup = self._setup
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # an engine never spans nodes
        arguments = {
            "trust_remote_code": setup.target.trust_remote_code,
            "device": self._hardware.device,
            "dtype": self._hardware.dtype,
            "tp_size": setup.tensor_parallel,
            "base_gpu_id": 0,
            "host": "127.0.0.1",
            "nccl_port": free_port(),
            "log_level": "error",
            "max_running_requests": setup.decode_requests,
            **arguments,
            **(SHARED_GPU_OPTIONS if setup.shares_gpu else {}),
            **setup.options,
        }
        our_models = needs_model_package(drafter, setup.target.model_type, setup.target.architecture)
        with (
            environment({"SGLANG_EXTERNAL_MODEL_PACKAGE": MODEL_PACKAGE} if our_models else {}),
            self._hardware.pulse.loading(),
            setup.target.loading() as folder,
        ):
            self._engine, self._watch = launch({"model_path": str(folder), **arguments}, self._hardware)
        self._purpose = purpose


def _check_delivered(written: Tensor) -> None:
    if written.any():
        cure = "Keep its prefix cache off in target.options."
    else:
        cure = (
            "Its capture plugin did not run: reinstall blockdraft in SGLang's environment, "
            "and look for plugin errors in the actor's log."
        )
    require(
        written.all(),
        f"SGLang delivered the hidden states of {int(written.sum())} tokens for a sample of {len(written)}. {cure}",
    )


def _grammar_parameters(request: Request) -> dict[str, str]:
    return {request.grammar.kind: request.grammar.text} if request.grammar else {}


def _generation(reply: dict[str, Any], proposals: int) -> Generation:
    meta = reply["meta_info"]
    reason = meta["finish_reason"]
    require(reason["type"] != "abort", f"SGLang gave up on a request ({reason.get('message')}). Check decode.*.")
    counts = list(meta.get("spec_correct_drafts_histogram") or [])
    if proposals:
        counts += [0] * (proposals + 1 - len(counts))
    return Generation(list(reply["output_ids"]), finished=reason["type"] == "stop", accepted_counts=counts)
