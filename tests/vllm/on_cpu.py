"""Run a blockdraft command with vLLM's CPU build: `.venv/vllm/bin/python -m tests.vllm.on_cpu eval draft=...`."""

import os
import sys

ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}
OVERRIDES = ["target.engine=vllm", *(f"target.options.{name}={value}" for name, value in OPTIONS.items())]

if __name__ == "__main__":
    from jobs.launch.cli import main

    os.environ.update(ENVIRONMENT)
    sys.argv[2:2] = OVERRIDES
    main()
