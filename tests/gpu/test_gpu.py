"""Needs a CUDA device, torch, transformers, triton and pytest, and nothing else."""

import copy

import pytest
import torch
from torch.testing import assert_close

from pipeline.attention.dense import dense_attention
from pipeline.attention.flex import flex_block_attention
from pipeline.attention.rule import AttentionRule
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.losses.terms import TERMS, Objective
from pipeline.target.model import TargetModel
from pipeline.target.vocabulary import load_vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.heads import assert_same_as_dense, tv_gradient_error
from tests.overfit import overfit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda")
WIDE = {"head_dim": 64}  # flex attention's kernels need at least 16


@pytest.mark.parametrize("vocab", [301, 151_936])
@pytest.mark.parametrize("term", TERMS)
def test_the_kernels_equal_the_dense_head(term, vocab):
    assert_same_as_dense(Objective({term: 1.0}), vocab, None, "cuda")


def test_the_bf16_tv_gradient():
    from pipeline.losses.kernels import TritonPasses

    assert tv_gradient_error(TritonPasses, "cuda") < 0.01


@pytest.mark.parametrize("rule", [AttentionRule(False), AttentionRule(True, 9), AttentionRule(False, 200)])
def test_flex_equals_dense_attention_forward_and_backward(rule):
    batch = tiny.random_batch((400, 30, 70), anchors=40, proposals=6)
    blocks = (len(batch.anchors), 7)
    sizes = [(*blocks, 4, 64), (*blocks, 2, 64), (*blocks, 2, 64), (500, 2, 64), (500, 2, 64)]
    inputs = [torch.randn(size, device=CUDA, requires_grad=True) for size in sizes]
    results = []
    for path in (flex_block_attention, dense_attention):
        output = path(rule, batch, 7, CUDA)(*inputs)
        results.append((output, torch.autograd.grad(output.sin().sum(), inputs)))
    assert_close(*results, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_bf16_row_follows_fp32_on_the_cpu_and_never_waits_for_the_gpu(kind):
    batch = tiny.random_batch((40, 60), anchors=20)
    objective = Objective({"lk_hybrid": 1, "e2e_tv": 1})
    drafter = build_drafter(tiny.make_config(kind, **WIDE))
    states = tiny.random_states(batch)
    totals = objective.denominators(batch.valid_counts, 3)
    ours = MicroBatchLoss(
        copy.deepcopy(drafter).to(CUDA, torch.bfloat16), load_vocabulary(tiny.spec(), CUDA, torch.bfloat16)
    )
    arguments = (batch, *(state.to(CUDA, torch.bfloat16) for state in states), objective, totals)
    ours(*arguments)[0].backward()  # compiles
    ours.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = ours(*arguments)[0]
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    expected = MicroBatchLoss(drafter, tiny.vocabulary())(batch, *states, objective, totals)[0]
    expected.backward()
    gradients = [torch.cat([p.grad.flatten().float().cpu() for p in model.parameters()]) for model in (ours, drafter)]
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)
    assert torch.cosine_similarity(*gradients, 0) > 0.98


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_overfitted_drafter_has_every_proposal_accepted(kind):
    target = TargetModel(tiny.spec(), CUDA, torch.float32)
    request = Request(tiny.prompts()[0])
    drafter = build_drafter(tiny.make_config(kind, **WIDE)).to(CUDA)
    decoder = Decoder(target)
    (answer,) = decoder.decode([request], DecodeOptions(17))
    overfit(drafter, target, request.input_ids, answer.output_ids, Objective({"ce": 1}, "decay"), steps=200)
    assert decoder.decode([request], DecodeOptions(17), drafter)[0].accepted_counts == [0, 0, 0, 4]
