"""The default benchmark, on a machine without Hydra or Ray. Prints a table, and the figures as JSON."""

import json

import torch

from pipeline.bench.shapes import SHAPES
from pipeline.bench.suite import run_suite, table

if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    report = run_suite(SHAPES["gpu" if on_gpu else "cpu"], torch.device("cuda" if on_gpu else "cpu"))
    print(table(report), json.dumps(report), sep="\n")
