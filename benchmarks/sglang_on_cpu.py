"""Run a blockdraft command with SGLang on a plain CPU: `python -m benchmarks.sglang_on_cpu eval draft=...`.

In place of a command, it takes a benchmark's module, such as benchmarks.regenerate_rate.
"""

import os
import runpy
import sys

from jobs.launch.cli import main
from tests.sglang.on_cpu import ENVIRONMENT, OVERRIDES

if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    sys.argv[2:2] = OVERRIDES
    if sys.argv[1].startswith("benchmarks."):
        runpy.run_module(sys.argv.pop(1), run_name="__main__")
    else:
        main()
