"""Run a blockdraft command with vLLM's CPU build: `.venv/vllm/bin/python -m benchmarks.vllm_on_cpu eval draft=...`."""

import os
import sys

from jobs.launch.cli import main
from tests.vllm.on_cpu import ENVIRONMENT, OVERRIDES

if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    sys.argv[2:2] = OVERRIDES
    main()
