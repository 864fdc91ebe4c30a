"""The environment and the settings that run SGLang on a plain CPU."""

from pathlib import Path

ENVIRONMENT = {
    "PYTHONPATH": f"{Path(__file__).parent / 'platform'}:{Path(__file__).parents[1] / 'forking'}",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
}
OPTIONS = {
    "attention_backend": "torch_native",
    "max_total_tokens": 8192,
    "mem_fraction_static": 0.5,
    "disable_cuda_graph": True,
    "sleep_on_idle": True,  # or its scheduler takes a whole core to wait
}
# The same for `sglang.launch_server`, whose flags are not always the names of its options.
SERVER_FLAGS = [
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native", "--sleep-on-idle"),
    *("--max-total-tokens", "8192", "--mem-fraction-static", "0.5"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
]
OVERRIDES = ["target.engine=sglang", *(f"target.options.{name}={value}" for name, value in OPTIONS.items())]
