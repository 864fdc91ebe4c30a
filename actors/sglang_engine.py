"""The target in stock SGLang: for capture, for plain generation, and for serving a drafter."""

import importlib.metadata
import os
import socket
import tempfile
import traceback
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from actors.cluster import environment
from actors.engine import Draft, EngineSetup
from actors.faults import StartFailed
from actors.logs import first_cause, log_size, own_log
from actors.placement import Hardware
from actors.sglang_capture import OWNER, Sheet
from pipeline.blocks import Ints
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.drafters.folder import drafter_folder, is_our_export, read_drafter, write_drafter
from pipeline.errors import UserError, first_line, require
from pipeline.export import SGLANG_MODELS, needs_model_package

TESTED_VERSION = "1.0.1"
UNTESTED_SWITCH = "BLOCKDRAFT_ALLOW_UNTESTED_SGLANG"
PLUGIN = "blockdraft_capture"
CAPTURE = "capture"


def check_installation(for_capture: bool) -> None:
    try:
        version = importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            f"SGLang is not installed. Run pip install sglang=={TESTED_VERSION}, or set target.engine=transformers."
        ) from None
    require(
        version.partition("+")[0] == TESTED_VERSION or os.environ.get(UNTESTED_SWITCH),
        f"SGLang {version} is installed, and blockdraft is tested with {TESTED_VERSION} only. "
        f"Install that version, or set {UNTESTED_SWITCH}=1 to try this one.",
    )
    if for_capture:
        allowed = os.environ.get("SGLANG_PLUGINS")
        require(
            PLUGIN in importlib.metadata.entry_points(group="sglang.srt.plugins").names,
            "SGLang cannot find blockdraft's capture plugin. Run pip install on blockdraft in SGLang's environment, "
            "on every node: a copy of the source is not enough.",
        )
        require(not allowed or PLUGIN in allowed, f"SGLANG_PLUGINS leaves out the capture plugin. Add {PLUGIN} to it.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _unlink_engine_files() -> None:
    """Take the names off the shared memory that a started engine has mapped. It would outlive the engine otherwise."""
    mapped: set[int] = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            regions = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped.update(int(region.split()[4]) for region in regions if " /dev/shm/" in region)
    for entry in os.scandir("/dev/shm"):
        if entry.name.startswith(("sglang_loads_", "sgl_shm_mq_", "sem.mp-")) and entry.inode() in mapped:
            Path(entry.path).unlink(missing_ok=True)


def _raise_child_failure(signal_number: int, frame: object) -> None:
    """A process of the engine that fails sends SIGQUIT. SGLang's own answer is to kill the actor, cause and all."""
    raise ChildProcessError("a process of the engine failed")


def _launch(arguments: dict[str, Any]) -> Any:
    log = own_log()
    offset = log_size(log)
    try:
        import sglang

        return sglang.Engine(**arguments)
    except Exception as error:  # whatever SGLang, its kernels or the target's code raise
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        if isinstance(error, ChildProcessError | RuntimeError):
            cause = first_cause(log, offset) or cause
        traceback.print_exc()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        raise StartFailed(
            f"SGLang could not start ({cause}). Check target.options and target.tensor_parallel. "
            f"The rest of its output is in {log}."
        ) from error


class SGLangEngine:
    """Capturing, plain generation and each drafter need an engine of their own, so one replaces another on demand."""

    def __init__(self, setup: EngineSetup, hardware: Hardware) -> None:
        check_installation(for_capture=bool(setup.taps))
        self._setup, self._hardware = setup, hardware
        self._engine: Any = None
        self._proposals = 0  # of the drafter being served
        self._purpose: Draft | str | None = None

    def capture(self, samples: list[Ints]) -> list[tuple[Tensor, Tensor]]:
        self._run_for_capture()
        setup, lengths = self._setup, [len(sample) for sample in samples]
        descriptor = os.memfd_create("blockdraft-capture")
        try:
            sheet = Sheet(descriptor, sum(lengths), len(setup.taps), setup.target.hidden_size, self._hardware.dtype)
            features, final_hidden, written = (part.split(lengths) for part in sheet.map(os.getpid()))
            self._engine.generate(
                input_ids=[sample.tolist() for sample in samples],
                sampling_params={"max_new_tokens": 0},
                rid=[sheet.request_id(first, uuid.uuid4().hex) for first in np.cumsum([0, *lengths[:-1]]).tolist()],
                return_hidden_states=False,
            )
        except ValueError as error:
            raise UserError(f"SGLang refused a sample ({first_line(error)}). Lower data.max_length.") from error
        finally:
            os.close(descriptor)
        for rows in written:
            require(
                rows.all(),
                f"SGLang delivered {int(rows.sum())} rows of hidden states for a sample of {len(rows)} tokens. "
                + (
                    "Keep its prefix cache off in target.options."
                    if rows.any()
                    else "Its capture plugin did not run: "
                    "reinstall blockdraft in SGLang's environment, and look for plugin errors in the actor's log."
                ),
            )
        return list(zip(features, final_hidden, strict=True))

    def own_scores(self, input_ids: Ints) -> tuple[Tensor, Tensor]:
        self._run_for_capture()
        reply = self._engine.generate(
            input_ids=input_ids.tolist(),
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=0,
            token_ids_logprob=sorted(set(input_ids.tolist())),
        )
        rows = reply["meta_info"]["input_token_ids_logprobs"][1:]
        scores, ids = (torch.tensor([[entry[part] for entry in row] for row in rows]) for part in (0, 1))
        return scores, ids

    def load(self, draft: Draft | None) -> None:
        if self._engine is not None and self._purpose == draft:
            return
        if draft is None:
            self._proposals = 0
            self._start(None, {}, needs_model_package(None, self._setup.target.model_type))
            return
        drafter = read_drafter(draft.path, self._setup.target, proposals=draft.proposals)
        folder, self._proposals = drafter_folder(draft.path, "draft"), drafter.config.proposals
        with tempfile.TemporaryDirectory() as scratch:
            if not is_our_export(folder):  # SGLang would misread some dialects without a word
                folder = Path(scratch)
                write_drafter(folder, drafter, getattr(torch, self._hardware.dtype))
            arguments = {"speculative_algorithm": drafter.config.worker, "speculative_draft_model_path": str(folder)}
            self._start(draft, arguments, needs_model_package(drafter.config, self._setup.target.model_type))

    def generate(self, requests: list[Request], options: DecodeOptions) -> list[Generation]:
        sampling, replies = options.sampling, []
        shared = {
            "max_new_tokens": options.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "stop_token_ids": list(self._setup.target.stop_ids),
        }
        for start in range(0, len(requests), options.batch_size):
            batch = requests[start : start + options.batch_size]
            parameters = [{**shared, **({r.grammar.kind: r.grammar.text} if r.grammar else {})} for r in batch]
            try:
                replies += self._engine.generate(input_ids=[r.input_ids for r in batch], sampling_params=parameters)
            except ValueError as error:
                raise UserError(f"SGLang refused a request ({first_line(error)}). Check decode.*.") from error
        return [_generation(reply, self._proposals) for reply in replies]

    def close(self) -> None:
        if self._engine is not None:
            self._engine.shutdown()
            self._engine = None

    def _run_for_capture(self) -> None:
        if self._engine is None or self._purpose != CAPTURE:
            arguments = {
                "enable_return_aux_hidden_states": True,
                "speculative_algorithm": "DFLASH",  # names the convention for taps; nothing is drafted
                "return_aux_hidden_state_layer_ids": list(self._setup.taps),
                "disable_radix_cache": True,  # a prefix hit would skip rows
                "disable_cuda_graph": True,  # nothing is decoded
                "max_running_requests": self._setup.capture_requests,
            }
            with environment({OWNER: str(os.getpid())}):
                self._start(CAPTURE, arguments, needs_model_package(None, self._setup.target.model_type))

    def _start(self, purpose: Draft | str | None, arguments: dict[str, Any], our_models: bool) -> None:
        self.close()
        setup = self._setup
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # an engine never spans nodes
        arguments = {
            "model_path": str(setup.target.folder()),
            "trust_remote_code": setup.target.trust_remote_code,
            "device": self._hardware.device,
            "dtype": self._hardware.dtype,
            "tp_size": setup.tensor_parallel,
            "base_gpu_id": 0,
            "host": "127.0.0.1",
            "nccl_port": free_port(),
            "log_level": "error",
            "max_running_requests": setup.decode_requests,
            "custom_sigquit_handler": _raise_child_failure,
            **arguments,
            **setup.options,
        }
        with environment({"SGLANG_EXTERNAL_MODEL_PACKAGE": SGLANG_MODELS} if our_models else {}):
            self._engine = _launch(arguments)
        self._purpose = purpose
        _unlink_engine_files()


def _generation(reply: dict[str, Any], proposals: int) -> Generation:
    meta = reply["meta_info"]
    reason = meta["finish_reason"]
    require(reason["type"] != "abort", f"SGLang gave up on a request ({reason.get('message')}). Check decode.*.")
    counts = list(meta.get("spec_correct_drafts_histogram") or [])
    counts += [0] * (proposals + 1 - len(counts)) if proposals else []
    return Generation(list(reply["output_ids"]), reason["type"] == "stop", accepted_counts=counts)
