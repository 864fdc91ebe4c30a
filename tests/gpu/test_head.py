"""The fused head with its Triton kernels, against the dense head. On a CPU they run in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadInput
from pipeline.losses.kernels import BLOCK, TritonPasses
from pipeline.losses.terms import TERMS, Objective
from pipeline.target.vocabulary import Vocabulary
from tests.gpu.references import assert_within_rounding, plain_head
from tests.gpu.setting import DEVICE, MARKS, ON_GPU, RECIPE, SCHEDULE, random_tensor
from tests.heads import assert_same_as_dense, tv_gradient_error

pytestmark = MARKS
# Chunks of its own size on a GPU, where the recipes' micro-batch makes several. The interpreter takes 20 ms a row.
kernels_head = partial(fused_head, passes=TritonPasses, chunk_rows=None if ON_GPU else 32)
SHAPE = RECIPE if ON_GPU else replace(RECIPE, anchors=4)


def scored(head, dtype, objective, with_bias):
    """Score a drafter that is partly right, as it is in most of a run."""
    torch.manual_seed(0)
    config = SHAPE.config("dspark")
    batch = SHAPE.micro_batch()
    width = config.hidden_size
    table = random_tensor(config.vocab_size, width, spread=2 * width**-0.5).to(dtype)
    final_hidden = random_tensor(len(batch.input_ids), width)
    taught = final_hidden[torch.tensor(batch.slot_indices(config.proposals), device=DEVICE)]
    sources = {"hidden": taught + random_tensor(*taught.shape, spread=0.5)}
    if with_bias:
        rank = config.markov_rank
        sources["bias_latent"] = random_tensor(*taught.shape[:2], rank)
        sources["bias_weight"] = random_tensor(config.vocab_size, rank, spread=0.5 * rank**-0.5)
    sources = {name: source.to(dtype).requires_grad_() for name, source in sources.items()}
    totals = objective.denominators(batch.valid_counts, config.proposals)
    output = head(HeadInput(**sources), batch, final_hidden.to(dtype), Vocabulary(table, table), objective, totals)
    gradients = torch.autograd.grad(output.loss, list(sources.values()))
    return {"loss": output.loss.detach(), "overlap": output.overlap, **dict(zip(sources, gradients, strict=True))}


def compare(head, objective, with_bias, record):
    ways = ((head, torch.bfloat16), (plain_head, torch.bfloat16), (plain_head, torch.float32))
    assert_within_rounding(*(scored(*way, objective, with_bias) for way in ways), record)


@pytest.mark.parametrize("with_bias", [False, True], ids=["no bias", "bias"])
@pytest.mark.parametrize("stage", SCHEDULE.stages)
def test_bf16_equals_the_dense_head(stage, with_bias, record_property):
    compare(kernels_head, SCHEDULE.stages[stage], with_bias, record_property)


def test_a_wrong_teacher_is_caught(record_property):
    def passes(logits, teacher, teacher_of, *rest):
        return TritonPasses(logits, teacher, teacher_of.roll(1), *rest)

    with pytest.raises(AssertionError, match=r"beyond rounding.*hidden"):
        compare(partial(kernels_head, passes=passes), SCHEDULE.stages["lk"], False, record_property)


@pytest.mark.parametrize("vocab", [301, RECIPE.sizes["vocab_size"] if ON_GPU else BLOCK + 33])
@pytest.mark.parametrize("term", TERMS)
def test_fp32_equals_the_dense_head(term, vocab):
    assert_same_as_dense(Objective({term: 1.0}), vocab, TritonPasses, DEVICE)


def test_the_bf16_tv_gradient(record_property):
    error = tv_gradient_error(TritonPasses, DEVICE)
    record_property("error", error)
    assert error < 0.01
