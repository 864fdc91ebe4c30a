"""The target in stock vLLM: for capture, for plain generation, and for serving a drafter."""

import os
import time
from typing import Any

import torch
from torch import Tensor

from actors.capture_buffer import UNWRITTEN, CaptureBuffer
from actors.engines.destinations import destination
from actors.engines.serving import ServingEngine
from actors.engines.vllm.description import ENGINE
from actors.engines.vllm.memory import AS_LONG_AS_FITS
from actors.engines.watch import Watch
from pipeline.blocks import Crop, Ints
from pipeline.decoding.grammar import structural_tag
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.errors import require

CONNECTOR = "actors.engines.vllm.connector"
SWITCHES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would inherit Ray's threads
}
GRAMMAR_NAMES = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
SCORED_TOKENS = 16
DELIVERY_SECONDS = 60
POLL_SECONDS = 0.0005


def constraint(request: Request, options: dict[str, Any]) -> dict[str, str]:
    """Return the request's grammar, for an engine with these options."""
    if request.grammar is None:
        return {}
    config = options | (options.get("structured_outputs_config") or {})
    if request.thinking is None or config.get("reasoning_parser"):  # with which vLLM waits by itself
        return {GRAMMAR_NAMES[request.grammar.kind]: request.grammar.text}
    any_whitespace = not config.get("disable_any_whitespace")
    return {"structural_tag": structural_tag(request.grammar, request.thinking, any_whitespace)}


class VLLMEngine(ServingEngine):
    description = ENGINE

    def capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> None:
        names = [destination(buffer, start, crop.spans.tolist()) for start, crop in samples.items()]
        places = [{"extra_args": {"kv_transfer_params": {"hidden_states_path": name}}} for name in names]
        self._prefill([crop.input_ids for crop in samples.values()], places)
        # The states leave on the engine's next step, which it takes by itself.
        deadline = time.monotonic() + DELIVERY_SECONDS
        for start, crop in samples.items():
            while (buffer.status[start : start + crop.rows] == UNWRITTEN).any():
                if time.monotonic() > deadline:
                    raise RuntimeError("vLLM did not deliver a sample's hidden states")
                time.sleep(POLL_SECONDS)

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        (reply,) = self._prefill([input_ids], [{"prompt_logprobs": SCORED_TOKENS}])
        positions = [list(entries.items())[:SCORED_TOKENS] for entries in reply.prompt_logprobs[1:]]
        scores = torch.tensor([[entry.logprob for _, entry in entries] for entries in positions])
        ids = torch.tensor([[token for token, _ in entries] for entries in positions])
        return scores, ids

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        sampling = options.sampling
        grammar = constraint(request, self._setup.options)
        with self._asking("a request", "Check decode.*."):
            parameters = SamplingParams(
                max_tokens=self._longest_answer(request, options),
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                stop_token_ids=list(self._setup.target.stop_ids),
                structured_outputs=StructuredOutputsParams(**grammar) if grammar else None,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            self._llm.llm_engine.add_request(key, {"prompt_token_ids": request.input_ids}, parameters)

    def collect(self) -> dict[str, Generation]:
        with self._watch.asking():
            replies = self._llm.llm_engine.step()  # which waits for the engine's next step
        self._hardware.pulse.beat()
        return {reply.request_id: self._generation(reply.outputs[0]) for reply in replies if reply.finished}

    def close(self) -> None:
        self._watch.stop()
        self._llm.llm_engine.engine_core.shutdown()

    def _generation(self, output: Any) -> Generation:
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM gave up on a request ({output.finish_reason})")
        metrics = output.spec_decode_metrics
        counts = self._accepted_counts(metrics.histogram if metrics else [])
        return Generation(list(output.token_ids), finished=output.finish_reason == "stop", accepted_counts=counts)

    def _prefill(self, samples: list[Ints], options: list[dict[str, Any]]) -> list[Any]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": sample.tolist()} for sample in samples]
        parameters = [SamplingParams(max_tokens=1, temperature=0, detokenize=False, **own) for own in options]
        with self._asking("a sample", "Lower data.max_length."):
            return self._llm.generate(prompts, parameters, use_tqdm=False)

    def _start_capturing(self) -> None:
        setup = self._setup
        layers = [*(tap + 1 for tap in setup.taps), setup.target.depth]  # vLLM counts a layer's input
        arguments = {
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
            },
            "kv_transfer_config": {
                "kv_connector": "BufferConnector",
                "kv_connector_module_path": CONNECTOR,
                "kv_role": "kv_producer",
                "kv_connector_extra_config": {"allow_custom_save_path": True, "use_synchronization_lock": False},
            },
            "worker_extension_cls": f"{CONNECTOR}.WorkerExtension",
            "enable_prefix_caching": False,
            "max_num_seqs": setup.capture_requests,
            **self._memory("capture"),
        }
        self._start(arguments)
        self._longest -= 1  # for the token that it insists on writing
        require(
            all(self._llm.collective_rpc("lend_final_norm")),
            f"The final norm of vLLM's {setup.target.architecture} was not found. Set another target.engine.",
        )

    def _start(self, arguments: dict[str, Any]) -> None:
        os.environ.update(SWITCHES)
        setup = self._setup
        arguments = {
            "trust_remote_code": setup.target.trust_remote_code,
            "dtype": self._hardware.dtype,
            "tensor_parallel_size": setup.tensor_parallel,
            "max_model_len": AS_LONG_AS_FITS,
            "max_num_seqs": setup.decode_requests,
            "generation_config": "vllm",
            **({"distributed_executor_backend": "mp"} if setup.tensor_parallel > 1 else {}),  # and not our Ray
            **arguments,
            **setup.options,
        }
        with self._starting() as folder:
            from vllm import LLM
            from vllm.exceptions import VLLMClientError

            self._llm = LLM(**{"model": folder, **arguments})
            self._watch = Watch("vLLM", self._hardware)
        self._longest = self._llm.llm_engine.vllm_config.model_config.max_model_len
        self._refusals = (ValueError, VLLMClientError)
