"""That the benchmark compares like with like. Its figures are not tested."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from pipeline.bench import measure
from pipeline.bench.shapes import SHAPES, Problem
from pipeline.bench.suite import LOSSES, attention_ways, head_ways, step_ways
from tests import runs, tiny


@pytest.mark.parametrize("term", LOSSES)
def test_the_baseline_computes_the_same_gradients(term):
    problem = Problem(SHAPES["tiny"], tiny.CPU)
    for ways in (head_ways(problem, term), attention_ways(problem), step_ways(problem, term)):
        assert_close(ways["ours"](), ways["baseline"](), atol=1e-5, rtol=1e-3)


def test_each_way_is_timed_and_weighed_by_itself():
    seconds = iter([0, 50, 50, 100, 100, 101, 110, 114])  # the clock around each way: a warm-up, and then a round
    ways = {"light": lambda: None, "heavy": lambda: torch.ones(25_000_000).sum()}
    with mock.patch.object(measure, "time", mock.Mock(perf_counter=lambda: next(seconds))):
        costs = measure.compare(ways, tiny.CPU, repeats=1)
    assert (costs["light"]["seconds"], costs["heavy"]["seconds"]) == (1, 4)
    assert costs["light"]["extra_bytes"] < 2e7 < 9e7 < costs["heavy"]["extra_bytes"]


@pytest.mark.system
def test_the_command_writes_the_ratios_and_the_figures_behind_them(cluster, tmp_path):
    runs.job("bench", tmp_path, None, "bench.shape=tiny", "bench.tokens=64", "bench.parts=[head,step,stream]")
    report = json.loads((tmp_path / "bench.json").read_text())
    head = report["parts"]["head/lk_hybrid"]
    step = report["parts"]["step/lk_hybrid"]
    assert report["head_speedup"] == head["baseline"]["seconds"] / head["ours"]["seconds"]
    assert report["step_speedup"] == step["baseline"]["seconds"] / step["ours"]["seconds"]
    assert report["head_memory_ratio"] == head["ours"]["extra_bytes"] / head["baseline"]["extra_bytes"]
    assert report["stream"]["row_bytes"] == 64 * 48 * 1024


def test_the_core_and_the_gpu_tests_need_no_other_library():
    absent = [
        "ray",
        "deepspeed",
        "sglang",
        "wandb",
        "hydra",
        "omegaconf",
        "datasets",
        "pyarrow",
        "xgrammar",
        "hypothesis",
    ]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import pytest, torch
from pipeline.bench import shapes, suite
assert suite.run_suite(shapes.SHAPES["tiny"], torch.device("cpu"), ["step"], 1)["step_speedup"]
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload"]))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "test_flex_equals_dense_attention" in result.stdout


def test_training_starts_without_the_client_for_servers():
    code = "import sys; sys.modules['openai'] = None; import jobs.build"
    subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT, check=True)
