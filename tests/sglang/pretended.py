"""SGLang's own resolver and its own sizing of the cache, on a GPU that is only pretended. Nothing is started.

Importing this changes SGLang for the whole process.
"""

# ruff: noqa: E402

import argparse
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.append(str(Path(__file__).parent / "platform"))
import cpu_activation

cpu_activation.activate()
from sglang.srt.utils import device

GIB = 2**30
CONTEXT_BYTES = 0.5 * GIB
HOPPER = {"is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_sm": 90, "device_capability": (9, 0)}
ADA = {"device_sm": 89, "device_capability": (8, 9)}
pretended = SimpleNamespace(memory=0)
device.get_device_memory_capacity = lambda *_, **__: pretended.memory / 2**20

from sglang.srt import platforms, runtime_context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.layers import quantization
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import resolve_spec_aux_hidden_state_config
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

platforms.current_platform.__class__ = CudaSRTPlatform
quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config  # as it does itself where it finds CUDA


@dataclass(frozen=True)
class Granted:
    requests: int
    tokens: int
    sliding_tokens: int | None
    window: int | None
    chunk: int
    share: float


@contextmanager
def on_card(card):
    pretended.memory = card.memory
    facts = ADA if "4090" in card.name else HOPPER
    with (
        runtime_context.override_platform(is_cuda=True, has_flashinfer=True, **facts),
        patch("torch.cuda.get_device_capability", return_value=facts["device_capability"]),
        patch("sglang.srt.configs.model_execution.resolve_role_shared_experts"),  # which imports the model's kernels
    ):
        try:
            yield
        finally:
            runtime_context.reset_context()


def from_options(options):
    return _resolved(ServerArgs(device="cuda", host="127.0.0.1", **options))


def from_flags(flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    ServerArgs.add_cli_args(parser)
    return _resolved(ServerArgs.from_cli_args(parser.parse_args([*flags, "--device", "cuda"])))


def _resolved(arguments):
    arguments.resolve_once()
    arguments.check_server_args()
    return arguments


def share_of(arguments):
    return resolved_view(arguments).mem_fraction_static


def granted(arguments, loaded_bytes, taken_bytes=0):
    """Size the pools, with so much loaded on a GPU of which another process has taken some."""
    runtime_context.reset_context()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    config = ModelConfig.from_server_args(arguments)
    algorithm = SpeculativeAlgorithm.from_string(runtime_context.get_spec().speculative_algorithm)
    Scheduler.init_model_execution_configs(
        SimpleNamespace(model_config=config, server_args=arguments, spec_algorithm=algorithm)
    )
    label, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=runtime_context.get_model().kv_cache_dtype,
        quant_config=None,
        model_dtype=config.dtype,
        is_draft_worker=False,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    schedule = runtime_context.get_schedule()
    window = (config.is_hybrid_swa and config.sliding_window_size) or config.attention_chunk_size
    free = pretended.memory - CONTEXT_BYTES - taken_bytes
    alone = SimpleNamespace(cpu_group=None, is_last_rank=True)
    with (
        patch.object(kv_cache_configurator, "get_available_gpu_memory", return_value=(free - loaded_bytes) / GIB),
        patch.object(kv_cache_configurator, "gc"),  # which takes a second
        runtime_context.get_parallel().override(world_group=alone),
    ):
        configurator = kv_cache_configurator.KVCacheConfigurator(
            **dict.fromkeys(["model", "forward_stream", "req_to_token_pool", "sampling_params_pool"]),
            **dict.fromkeys(["token_to_kv_pool_allocator", "memory_pool_config"]),
            device="cuda",
            gpu_id=0,
            attn_dp_size=1,
            pp_size=1,
            pp_group=alone,
            model_config=config,
            server_args=arguments,
            kv_cache_dtype=dtype,
            kv_cache_dtype_str=label,
            model_dtype=config.dtype,
            page_size=schedule.page_size,
            sliding_window_size=window,
            spec_algorithm=algorithm,
            is_draft_worker=False,
            post_capture_kv_active=False,
            spec_aux_config=resolve_spec_aux_hidden_state_config(
                server_args=arguments, model_config=config, spec_algorithm=algorithm, is_draft_worker=False
            ),
            is_hybrid_swa=config.is_hybrid_swa,
            is_hybrid_swa_compress=config.is_hybrid_swa_compress,
            use_mla_backend=config.attention_arch == AttentionArch.MLA,
            layer_info=resolve_layer_indices(model=None, model_config=config, is_draft_worker=False),
        )
        pools, _ = configurator._resolve_memory_pool_config(free / GIB)
    return Granted(
        requests=pools.max_running_requests,
        tokens=pools.max_total_num_tokens,
        sliding_tokens=pools.swa_max_total_num_tokens,
        window=window,
        chunk=schedule.chunked_prefill_size,
        share=schedule.mem_fraction_static,
    )
