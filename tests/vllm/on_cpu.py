"""The environment and the settings that run vLLM's CPU build."""

from pathlib import Path

ENVIRONMENT = {
    # `vllm serve` asks for the version of the package `vllm`, and the CPU build has another name.
    "PYTHONPATH": f"{Path(__file__).parent / 'metadata'}:{Path(__file__).parents[1] / 'forking'}",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}
# The same for `vllm serve`, which would listen on every address.
SERVER_FLAGS = [
    *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager"),
    *("--kv-cache-memory-bytes", str(2**28), "--gpu-memory-utilization", "0.1"),
]
OVERRIDES = ["target.engine=vllm", *(f"target.options.{name}={value}" for name, value in OPTIONS.items())]
