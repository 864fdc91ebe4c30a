"""Tiny drafters: a micro-batch never waits for the GPU, and what is trained there is what decoding proposes."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.losses.terms import Objective
from pipeline.target.model import TargetModel
from pipeline.target.vocabulary import load_vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.gpu.setting import DEVICE, MARKS, ON_GPU
from tests.overfit import overfit

pytestmark = MARKS
WIDE = {"head_dim": 64}  # flex attention's kernels need at least 16


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_bf16_row_follows_fp32_on_the_cpu_and_never_waits_for_the_gpu(kind):
    batch = tiny.random_batch((40, 60), anchors=20)
    objective = Objective({"lk_hybrid": 1, "e2e_tv": 1})
    drafter = build_drafter(tiny.make_config(kind, **WIDE))
    states = tiny.random_states(batch)
    totals = objective.denominators(batch.valid_counts, 3)
    ours = MicroBatchLoss(
        copy.deepcopy(drafter).to(DEVICE, torch.bfloat16), load_vocabulary(tiny.spec(), DEVICE, torch.bfloat16)
    )
    arguments = (batch, *(state.to(DEVICE, torch.bfloat16) for state in states), objective, totals)
    ours(*arguments)[0].backward()  # compiles
    ours.zero_grad()
    with no_waiting() if ON_GPU else nullcontext():
        loss = ours(*arguments)[0]
        loss.backward()

    expected = MicroBatchLoss(drafter, tiny.vocabulary())(batch, *states, objective, totals)[0]
    expected.backward()
    gradients = [torch.cat([p.grad.flatten().float().cpu() for p in model.parameters()]) for model in (ours, drafter)]
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)
    assert torch.cosine_similarity(*gradients, 0) > 0.98


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_overfitted_drafter_has_every_proposal_accepted(kind):
    target = TargetModel(tiny.spec(), DEVICE, torch.float32)
    request = Request(tiny.prompts()[0])
    drafter = build_drafter(tiny.make_config(kind, **WIDE)).to(DEVICE)
    decoder = Decoder(target)
    (answer,) = decoder.decode([request], DecodeOptions(17))
    overfit(drafter, target, request.input_ids, answer.output_ids, Objective({"ce": 1}, "decay"), steps=200)
    assert decoder.decode([request], DecodeOptions(17), drafter)[0].accepted_counts == [0, 0, 0, 4]
