"""The benchmark, one case at a time. Speed is recorded. What is asserted is that it compares like with like."""

from dataclasses import asdict
from importlib.util import find_spec

import pytest
import torch

from benchmarks.peers import PEERS, measure_peer
from pipeline.bench.shapes import SHAPES, Problem
from pipeline.bench.suite import CASES, case_ways, measure_case
from tests.gpu.setting import DEVICE, MARKS, ON_GPU

pytestmark = MARKS
SHAPE = SHAPES["gpu" if ON_GPU else "tiny"]
REPEATS = 5


@pytest.fixture(scope="module")
def problem():
    return Problem(SHAPE, DEVICE)


def agreement(problem, case):
    """Return the cosine between our gradients and the baseline's."""
    ways = case_ways(problem, case)
    ours, baseline = (torch.cat([part.flatten() for part in ways[way]()]).float() for way in ("ours", "baseline"))
    return float((ours * baseline).sum() / (ours.norm() * baseline.norm()))


@pytest.mark.parametrize("case", [*CASES, *(peer for peer in PEERS if find_spec(peer))])
def test_speed(case, problem, record_property):
    figures = measure_peer(case, problem, REPEATS) if case in PEERS else measure_case(problem, case, REPEATS)
    assert "error" not in figures, figures["error"]
    headline = f"{figures['ours']['seconds'] * 1e3:.1f} ms, {figures['speedup']:.2f} times the baseline's speed"
    for name, value in {**figures, "shape": asdict(SHAPE), "headline": headline}.items():
        record_property(name, value)
    if case in CASES:
        cosine = agreement(problem, case)
        record_property("cosine", cosine)
        assert cosine > 0.98
