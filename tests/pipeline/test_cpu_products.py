"""The tiny target's weights are too few for oneDNN, so these tests send every product there."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.losses.terms import Objective
from pipeline.target import cpu_products
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from pipeline.training.loss import MicroBatchLoss
from tests import families, tiny


def for_all_products(monkeypatch):
    monkeypatch.setattr(cpu_products, "FEWEST_WEIGHTS", 1)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_training_has_the_same_loss_and_gradients(kind, monkeypatch):
    batch = tiny.random_batch()
    objective = Objective({"lk_hybrid": 1.0})
    inputs = (batch, *tiny.random_states(batch), objective, objective.denominators(batch.valid_counts, 3))

    def trained():
        drafter = tiny.random_drafter(kind)
        drafter.tune(recompute_layers=False, compile_modules=False)
        loss, _ = MicroBatchLoss(drafter, tiny.vocabulary())(*inputs)
        return type(drafter.fc), loss, torch.autograd.grad(loss, list(drafter.parameters()))

    usual, *expected = trained()
    for_all_products(monkeypatch)
    own, *ours = trained()
    assert own is not usual
    assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_decoding_takes_the_same_rounds(kind, monkeypatch):
    asked = ([Request(prompt) for prompt in tiny.prompts()], DecodeOptions(24, batch_size=3), tiny.golden_drafter(kind))
    expected = tiny.decoder().decode(*asked)
    for_all_products(monkeypatch)
    target = TargetModel(tiny.spec(), tiny.CPU, torch.float32)
    assert Decoder(target).decode(*asked) == expected
    assert any(weight.is_mkldnn for weight in target.decoder.parameters())


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_runs_without_reading_a_laid_out_weight(family, tmp_path, monkeypatch):
    spec = replace(read_target(str(families.save_family(tmp_path, family))), stop_ids=())
    asked = ([Request(tiny.prompts()[0])], DecodeOptions(4))
    expected = Decoder(TargetModel(spec, tiny.CPU, torch.float32)).decode(*asked)
    for_all_products(monkeypatch)
    assert Decoder(TargetModel(spec, tiny.CPU, torch.float32)).decode(*asked) == expected


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_bf16_gives_the_same_states_within_rounding(family, tmp_path, monkeypatch):
    spec = read_target(str(families.save_family(tmp_path, family, spread=0.02)))
    ids = tiny.random_batch((20,)).input_ids
    expected = TargetModel(spec, tiny.CPU, torch.bfloat16).capture(ids, (0,))[1].float()
    for_all_products(monkeypatch)
    target = TargetModel(spec, tiny.CPU, torch.bfloat16)
    assert (target.capture(ids, (0,))[1] - expected).norm() < 0.02 * expected.norm()
    is_laid_out = any(weight.is_mkldnn for weight in target.decoder.parameters())
    assert is_laid_out == torch.ops.mkldnn._is_mkldnn_bf16_supported()
