"""Estimate a micro-batch's time on an H100 by counting: `python -m benchmarks.gpu_estimate [key=value...]`."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pipeline.attention import flex
from pipeline.blocks import MicroBatch
from pipeline.drafters.config import DrafterConfig
from tests import runs, tiny
from tests.gpu_dry.cards import H100, lowering, pretending
from tests.gpu_dry.trace import fullest_micro_batch, meta_as_gpu, recipe_model, trace_step

PEAK_FLOPS = 989e12
# Assumed rates: large bf16 products, flex attention, and kernels that only move memory.
PRODUCT_FLOPS = 700e12
ATTENTION_FLOPS = 300e12
BYTES_A_SECOND = 2.5e12
SUM_BYTES = 2 + 4 + 4  # to add a parameter's bf16 gradient to its fp32 sum


def fused_bytes(graph: GraphModule, layouts: Sequence[Any]) -> int:
    """Return the bytes that Inductor's fused kernels for this graph read and write, by Inductor's own count."""
    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with fake_mode:
        inputs = [
            torch.empty_strided(x[0], x[1], dtype=x[2], device="meta") if isinstance(x, tuple) else x for x in layouts
        ]
        tensors = [x for x in inputs if isinstance(x, Tensor)]

        def with_sizes(*given: Tensor) -> list[Tensor]:
            remaining = iter(given)
            results = graph(*(next(remaining) if isinstance(x, Tensor) else x for x in inputs))
            return [result for result in results if isinstance(result, Tensor)]

        static = make_fx(with_sizes)(*tensors)
    with pretending(H100), lowering(static) as (lowered, inputs):
        lowered.run(*inputs)
        lowered.init_wrapper_code()
        with V.set_debug_handler(torch._inductor.debug.DebugContext()):
            nodes = Scheduler(lowered.operations).nodes
        return sum(node.get_read_write_buffers_sizes() for node in nodes if not node.is_extern())


def attention_flops(config: DrafterConfig, batch: MicroBatch) -> int:
    """Two products forward and four backward, over the tiles that the mask keeps."""
    masks: list[Any] = [flex.block_mask(rule, batch, config.block_size, tiny.CPU) for rule in config.rules]
    tiles = sum(int(mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum()) for mask in masks)
    return 6 * 2 * tiles * flex.TILE**2 * config.num_attention_heads * config.head_dim


def main(overrides: list[str]) -> None:
    settings = runs.settings("experiment=qwen3_8b_dfly", *overrides)
    batch = fullest_micro_batch(settings)
    with meta_as_gpu():
        model = recipe_model(settings)
        trace = trace_step(model, batch, next(iter(settings.schedule.stages.values())))
    counted = {}
    for graph, layouts in trace.graphs:
        if graph not in counted:
            counted[graph] = fused_bytes(graph, layouts)
        trace.traffic["fused kernels"] += counted[graph]
    trace.traffic["summing gradients"] = SUM_BYTES * sum(parameter.numel() for parameter in model.parameters())

    attention = attention_flops(model.drafter.config, batch)
    traffic = trace.traffic.total()
    seconds = trace.product_flops / PRODUCT_FLOPS + attention / ATTENTION_FLOPS + traffic / BYTES_A_SECOND
    print(f"Products: {trace.product_flops / 1e12:.1f} TFLOP. Attention: {attention / 1e12:.1f} TFLOP.")
    print(f"Other traffic: {traffic / 1e9:.1f} GB, of which")
    for name, size in trace.traffic.most_common(5):
        print(f"  {size / 1e9:5.1f} GB {name}")
    print(f"Peak memory of the micro-batch: {trace.peak_bytes / 1e9:.1f} GB.")
    share = (trace.product_flops + attention) / seconds / PEAK_FLOPS
    print(f"Estimate: {seconds * 1e3:.0f} ms, {share:.0%} of an H100's peak.")


if __name__ == "__main__":
    main(sys.argv[1:])
