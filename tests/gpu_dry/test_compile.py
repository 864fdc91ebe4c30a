"""Every kernel that a step launches compiles for each card, and fits its shared memory."""

from contextlib import suppress
from functools import cache, partial
from unittest import mock

import pytest
import torch
import triton
from torch._dynamo.backends.common import aot_autograd

from pipeline.attention import flex
from pipeline.attention.rule import AttentionRule
from pipeline.losses import kernels
from tests import tiny
from tests.gpu_dry.cards import CARDS, L40S, compile_flex_kernel

pytestmark = pytest.mark.gpu_dry
each_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.architecture}")
RULES = [AttentionRule(False), AttentionRule(False, 2048), AttentionRule(True), AttentionRule(True, 2048)]
HEADS = {64: (9, 3), 128: (32, 8), 256: (16, 2)}  # by head size: query heads, and key heads


class Compiled(Exception):
    """Ends a call once its graphs exist, since a CPU could not run them."""


@cache
def flex_graphs(head_size, dtype):
    """Return the graphs that torch.compile makes for micro-batches of one bucket, under every rule."""
    graphs = []

    def stop(*inputs):
        raise Compiled

    def keep(graph, inputs):
        graphs.append(graph)
        return stop

    torch.compiler.reset()
    with mock.patch("torch.compile", partial(torch.compile, backend=aot_autograd(fw_compiler=keep, bw_compiler=keep))):
        kernel = flex.compiled_flex.__wrapped__()
    heads, key_heads = HEADS[head_size]
    batches = [tiny.whole_batch(range(8192), range(0, 8192, 8), 7), tiny.random_batch((900, 800), 500, 7)]
    with (
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
    ):
        for batch in batches:
            blocks = (len(batch.anchors), 8)
            tokens = len(batch.input_ids)
            shapes = [(*blocks, heads), (*blocks, key_heads), (*blocks, key_heads), *[(tokens, key_heads)] * 2]
            inputs = [torch.empty(*shape, head_size, dtype=dtype, requires_grad=True) for shape in shapes]
            for rule in RULES:
                with suppress(Compiled):
                    flex.flex_block_attention(rule, batch, 8, tiny.CPU, kernel)(*inputs)
    return graphs


@pytest.mark.parametrize(
    ("head_size", "dtype", "card"),
    [*((size, torch.bfloat16, card) for size in HEADS for card in CARDS), (128, torch.float32, L40S)],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_flex_attention_forward_and_backward(head_size, dtype, card):
    forward, backward = flex_graphs(head_size, dtype)  # a rule is data to the mask, so all rules share these two
    assert "flex_attention_backward" in backward.code
    for graph in (forward, backward):
        kernel = compile_flex_kernel(graph, card)
        assert f"sm_{card.architecture}" in kernel.asm["ptx"]
        assert 0 < kernel.metadata.shared <= card.shared_memory


@each_card
@pytest.mark.parametrize("logits", ["*bf16", "*fp32"])
def test_the_heads_kernels(logits, card):
    sizes = {"vocab": 151_936, "block": kernels.BLOCK}
    types = {"logits": logits, "teacher": logits, "teacher_of": "*i64", "labels": "*i64"}
    for kernel in (kernels.normaliser_kernel, kernels.statistics_kernel, kernels.gradient_kernel):
        signature = {name: "constexpr" if name in sizes else types.get(name, "*fp32") for name in kernel.arg_names}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature) - len(sizes))}
        source = triton.compiler.ASTSource(kernel, signature, sizes, aligned)
        compiled = card.compile(source, num_warps=kernels.WARPS)
        assert f"sm_{card.architecture}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= card.shared_memory
