"""The head, attention and the whole step, each beside its baseline and its floor."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch

from pipeline.attention.flex import flex_block_attention
from pipeline.attention.sdpa import sdpa_attention
from pipeline.bench.baseline import baseline_attention, baseline_loss
from pipeline.bench.floor import attention_products, floor, head_products, step_products
from pipeline.bench.measure import Work, compare
from pipeline.bench.shapes import PROPOSALS, Problem, Shape
from pipeline.drafters.backbone import AttentionPath
from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadInput
from pipeline.losses.terms import Objective
from pipeline.training.loss import MicroBatchLoss

PRODUCTS = {"head": head_products, "attention": attention_products, "step": step_products}
PARTS = tuple(PRODUCTS)
LOSSES = ("lk_hybrid", "e2e_tv")
CASES = (*(f"head/{term}" for term in LOSSES), "attention", *(f"step/{term}" for term in LOSSES))


def head_ways(problem: Problem, term: str) -> dict[str, Work]:
    hidden = problem.random(len(problem.batch.anchors), PROPOSALS, problem.shape.hidden_size).requires_grad_()
    objective = Objective({term: 1.0})
    totals = objective.denominators(problem.batch.valid_counts, PROPOSALS)
    shared = (problem.batch, problem.final_hidden, problem.vocabulary, objective, totals)
    return {
        "ours": lambda: torch.autograd.grad(fused_head(HeadInput(hidden), *shared).loss, hidden),
        "baseline": lambda: torch.autograd.grad(baseline_loss(hidden, *shared), hidden),
    }


def attention_ways(problem: Problem) -> dict[str, Work]:
    """Run one layer, forward and backward, with the building of its mask."""
    config = problem.config
    batch = problem.batch
    device = problem.device
    blocks = (len(batch.anchors), config.block_size)
    keys = (config.num_key_value_heads, config.head_dim)
    sizes = [
        (*blocks, config.num_attention_heads, config.head_dim),
        *[blocks + keys] * 2,
        *[(len(batch.input_ids), *keys)] * 2,
    ]
    inputs = [problem.random(*size).requires_grad_() for size in sizes]

    def through(path: AttentionPath) -> Work:
        return lambda: torch.autograd.grad(
            path(config.rules[0], batch, config.block_size, device)(*inputs), inputs, inputs[0]
        )

    ours = sdpa_attention if device.type == "cpu" else flex_block_attention
    return {"ours": through(ours), "baseline": through(baseline_attention)}


def step_ways(problem: Problem, term: str) -> dict[str, Work]:
    drafter = problem.drafter
    batch = problem.batch
    vocabulary = problem.vocabulary
    objective = Objective({term: 1.0})
    totals = objective.denominators(batch.valid_counts, PROPOSALS)
    parameters = list(drafter.parameters())

    def ours() -> object:
        loss, _ = MicroBatchLoss(drafter, vocabulary)(batch, problem.features, problem.final_hidden, objective, totals)
        return torch.autograd.grad(loss, parameters)

    def baseline() -> object:
        hidden = drafter(batch, problem.features, vocabulary, baseline_attention)
        loss = baseline_loss(hidden, batch, problem.final_hidden, vocabulary, objective, totals)
        return torch.autograd.grad(loss, parameters)

    return {"ours": ours, "baseline": baseline}


def with_ratios(figures: dict[str, Any]) -> dict[str, Any]:
    ours = figures["ours"]
    if "baseline" in figures:
        figures["speedup"] = figures["baseline"]["seconds"] / ours["seconds"]
        figures["memory_ratio"] = ours["extra_bytes"] / max(figures["baseline"]["extra_bytes"], 1)
    if "floor" in figures:
        figures["floor_ratio"] = ours["seconds"] / figures["floor"]["seconds"]
    return figures


def case_ways(problem: Problem, case: str) -> dict[str, Work]:
    part, _, term = case.partition("/")
    if part == "attention":
        return attention_ways(problem)
    return head_ways(problem, term) if part == "head" else step_ways(problem, term)


def measure_case(problem: Problem, case: str, repeats: int = 3, baseline: bool = True) -> dict[str, Any]:
    ways = {name: work for name, work in case_ways(problem, case).items() if baseline or name == "ours"}
    ways["floor"] = floor(problem, PRODUCTS[case.partition("/")[0]](problem))
    return with_ratios(compare(ways, problem.device, repeats))


def run_suite(
    shape: Shape, device: torch.device, parts: Collection[str] = PARTS, repeats: int = 3, baseline: bool = True
) -> dict[str, Any]:
    """Measure the parts. `baseline` can be left out for shapes at which it does not fit in memory."""
    problem = Problem(shape, device)
    chosen = [case for case in CASES if case.partition("/")[0] in parts]
    results = {case: measure_case(problem, case, repeats, baseline) for case in chosen}
    head, step = (results.get(f"{part}/lk_hybrid", {}) for part in ("head", "step"))
    return {
        "head_speedup": head.get("speedup"),
        "head_memory_ratio": head.get("memory_ratio"),
        "step_speedup": step.get("speedup"),
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "shape": asdict(shape),
        "parts": results,
    }


def _cost_cell(cost: dict[str, float] | None) -> str:
    if cost is None:
        return " " * 20
    return f"{cost['seconds'] * 1e3:>8,.0f} ms{cost['extra_bytes'] / 1e6:>6,.0f} MB"


def table(report: dict[str, Any]) -> str:
    lines = [f"{report['device']}\n{'':<18}{'ours':>20}{'baseline':>20}{'speed-up':>10}{'memory':>8}{'x floor':>9}"]
    for name, figures in report["parts"].items():
        cells = [_cost_cell(figures.get(way)) for way in ("ours", "baseline")]
        for ratio, width in (("speedup", 10), ("memory_ratio", 8), ("floor_ratio", 9)):
            cells.append(f"{figures[ratio]:>{width}.2f}" if ratio in figures else " " * width)
        lines.append(f"{name:<18}" + "".join(cells))
    return "\n".join(lines)
