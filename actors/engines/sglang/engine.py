"""The target in stock SGLang: for capture, for plain generation, and for serving a drafter."""

import asyncio
import os
from typing import Any

import torch
from torch import Tensor

from actors.capture_buffer import UNWRITTEN, CaptureBuffer
from actors.engines.destinations import destination
from actors.engines.process import free_port
from actors.engines.serving import ServingEngine
from actors.engines.sglang.description import ENGINE, model_package
from actors.engines.sglang.launch import launch
from actors.runtime.environment import environment
from pipeline.blocks import Crop, Ints
from pipeline.decoding.grammar import structural_tag
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.errors import require

WAIT_SECONDS = 0.25


def constraint(request: Request, options: dict[str, Any]) -> dict[str, str]:
    """Return the request's grammar, for an engine with these options."""
    if request.grammar is None:
        return {}
    if request.thinking is None:
        return {request.grammar.kind: request.grammar.text}
    compact = options.get("constrained_json_disable_any_whitespace")
    return {"structural_tag": structural_tag(request.grammar, request.thinking, any_whitespace=not compact)}


class SGLangEngine(ServingEngine):
    description = ENGINE
    reads_exports_in_place = True

    def capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> None:
        with self._asking("a sample", "Lower data.max_length."):
            self._engine.generate(
                input_ids=[crop.input_ids.tolist() for crop in samples.values()],
                sampling_params={"max_new_tokens": 0},
                rid=[destination(buffer, start, crop.spans.tolist()) for start, crop in samples.items()],
                return_hidden_states=False,
            )
        for start, crop in samples.items():
            _check_delivered(buffer.status[start : start + crop.rows] != UNWRITTEN)

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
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

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        sampling = options.sampling
        parameters: dict[str, Any] = {
            "max_new_tokens": self._longest_answer(request, options),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "stop_token_ids": list(self._setup.target.stop_ids),
            **constraint(request, self._setup.options),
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
        return {key: self._generation(reply) for key, reply in replies.items()}

    def close(self) -> None:
        self._watch.stop()
        self._engine.shutdown()

    def _generation(self, reply: dict[str, Any]) -> Generation:
        meta = reply["meta_info"]
        reason = meta["finish_reason"]
        require(reason["type"] != "abort", f"SGLang gave up on a request ({reason.get('message')}). Check decode.*.")
        counts = self._accepted_counts(meta.get("spec_correct_drafts_histogram") or [])
        return Generation(list(reply["output_ids"]), finished=reason["type"] == "stop", accepted_counts=counts)

    def _start_capturing(self) -> None:
        setup = self._setup
        arguments = ENGINE.capture_arguments(setup.target, setup.drafter, setup.taps)
        self._start({**arguments, "max_running_requests": setup.capture_requests, **self._memory("capture")})
        self._longest = self._facts["max_req_input_len"]

    def _start(self, arguments: dict[str, Any]) -> None:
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
            **setup.options,
        }
        variables = model_package(self._served, setup.target.model_type, setup.target.architecture)
        with environment(variables), self._starting() as folder:
            self._engine, self._watch, self._facts = launch({"model_path": folder, **arguments}, self._hardware)
        self._longest = self._facts["max_req_len"]
        self._under_way: dict[asyncio.Task[Any], str] = {}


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
