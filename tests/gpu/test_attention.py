"""The compiled flex attention in bf16, against plain attention. On a CPU it has a forward pass only."""

from dataclasses import replace

import pytest
import torch

from pipeline.attention.flex import flex_block_attention
from pipeline.attention.rule import AttentionRule
from tests.gpu.references import assert_within_rounding, plain_attention
from tests.gpu.setting import DEVICE, MARKS, ON_GPU, RECIPE, random_tensor

pytestmark = MARKS
INPUTS = ("query", "key", "value", "context_key", "context_value")
SLIDING = RECIPE.config("dflash2").rules[0]
# By name: the drafter, the rule where it is not the drafter's own, and whether the micro-batch needs no padding.
CASES = {
    "dflash": ("dflash", None, True),
    "dflash2": ("dflash2", None, True),
    "dspark": ("dspark", None, True),
    "padded": ("dflash", None, False),
    "causal": ("dflash2", AttentionRule(True, SLIDING.window), False),
}


def attended(path, dtype, rule, config, batch, backward):
    torch.manual_seed(0)
    blocks = (len(batch.anchors), config.block_size)
    keys = (config.num_key_value_heads, config.head_dim)
    # Sharp scores, as a trained layer has. With flat ones, one wrong key among thousands would drown in rounding.
    query = random_tensor(*blocks, config.num_attention_heads, config.head_dim, spread=2)
    others = [random_tensor(*size, *keys) for size in (blocks, blocks, *[batch.input_ids.shape] * 2)]
    inputs = [tensor.to(dtype).requires_grad_(backward) for tensor in (query, *others)]
    output = path(rule, batch, config.block_size, DEVICE)(*inputs)
    if not backward:
        return {"output": output}
    gradients = torch.autograd.grad(output, inputs, random_tensor(*output.shape).to(dtype))
    return {"output": output.detach(), **dict(zip(INPUTS, gradients, strict=True))}


def compare(our_rule, rule, config, batch, record, backward=ON_GPU):
    ours = attended(flex_block_attention, torch.bfloat16, our_rule, config, batch, backward)
    plain, exact = (
        attended(plain_attention, dtype, rule, config, batch, backward) for dtype in (torch.bfloat16, torch.float32)
    )
    record("backward", backward)
    assert_within_rounding(ours, plain, exact, record)


@pytest.mark.parametrize("case", CASES)
def test_flex_equals_dense_attention(case, record_property):
    kind, rule, full = CASES[case]
    config = RECIPE.config(kind)
    rule = rule or config.rules[0]
    compare(rule, rule, config, RECIPE.micro_batch(full=full), record_property)


def test_a_window_that_is_one_key_short_is_caught(record_property):
    short = replace(SLIDING, window=SLIDING.window - 1)
    with pytest.raises(AssertionError, match=r"beyond rounding.*output"):
        compare(short, SLIDING, RECIPE.config("dflash2"), RECIPE.micro_batch(), record_property)
