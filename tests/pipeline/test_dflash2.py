import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.dflash2 import BlockConvolution
from pipeline.drafters.registry import build_drafter
from pipeline.losses.terms import Objective
from pipeline.serving.folder import write_drafter
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.overfit import overfit


def test_the_golden_selector_term():
    drafter = tiny.golden_drafter("dflash2")
    golden = tiny.golden_sequence()
    batch = tiny.whole_batch(golden["input_ids"].tolist(), golden["anchors"].tolist(), 3)
    hidden = drafter(batch, golden["features"], tiny.vocabulary())
    previous = golden["input_ids"][batch.slot_indices(3)]
    bias = drafter.candidate_selector(hidden, previous, torch.arange(48).expand(6, 3, 48))
    assert_close(
        bias, load_file(tiny.GOLDEN / "expected" / "dflash2.safetensors")["selector_bias"], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("kernel", [1, 2, 3, 6])
def test_the_convolution_reaches_back_within_its_block_and_nowhere_else(kernel):
    convolution = tiny.randomise(BlockConvolution(tiny.make_config("dflash2", conv_kernel_size=kernel)))
    jacobian = torch.autograd.functional.jacobian(lambda y: convolution(y, torch.tanh).sum(-1), torch.randn(3, 4, 32))
    back = torch.arange(4)[:, None] - torch.arange(4)
    within_block = (back >= 0) & (back <= 2 * (kernel - 1))
    assert torch.equal(jacobian.ne(0).any(-1).view(12, 12), torch.block_diag(*[within_block] * 3))


def test_the_selector_loss_is_cross_entropy_over_the_candidates_with_the_label_among_them():
    drafter = tiny.random_drafter("dflash2")
    batch = tiny.random_batch()
    objective = Objective({"e2e_tv": 1})
    states = tiny.random_states(batch)
    totals = objective.denominators(batch.valid_counts, 3)
    _, figures = MicroBatchLoss(drafter, tiny.vocabulary())(batch, *states, objective, totals)

    hidden = drafter(batch, states[0], tiny.vocabulary())
    logits = tiny.block_logits(drafter, batch, states[0])
    expected = 0
    found = set()
    for block, slot in zip(*batch.valid(3).nonzero(), strict=True):
        previous, label = batch.input_ids[batch.anchors[block] + slot :][:2].tolist()
        best = logits[block, slot].argsort(descending=True)[:4].tolist()
        found.add(label in best)
        ids = torch.tensor(best if label in best else [*best[:3], label])
        scores = logits[block, slot, ids] + drafter.candidate_selector(hidden[block, slot], torch.tensor(previous), ids)
        expected -= scores.log_softmax(0)[ids == label].sum() * torch.tensor(-slot / 4).exp() / totals.decay
    assert found == {True, False}
    assert figures["loss_selector"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_authors_package_makes_the_same_proposals_with_a_drafter_that_we_trained(tmp_path):
    from dflash.model import DFlash2DraftModel
    from transformers import AutoModelForCausalLM

    prompt = tiny.prompts()[1]
    drafter = build_drafter(tiny.make_config("dflash2", sliding_window=6, is_causal=False))
    (answer,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(20))
    overfit(drafter, tiny.target(), prompt, answer.output_ids, Objective({"lk_hybrid": 1}), steps=40)
    write_drafter(tmp_path, drafter, torch.float32)
    (ours,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(40), drafter)

    target = AutoModelForCausalLM.from_pretrained(tiny.TARGET)
    verified = []
    target.register_forward_pre_hook(lambda module, inputs: verified.append(inputs[0][0, 1:].tolist()))
    output = DFlash2DraftModel.from_pretrained(tmp_path).spec_generate(target, torch.tensor([prompt]), 48, None)
    assert output[0, len(prompt) :][:40].tolist() == ours.output_ids
    assert verified[1 : 1 + len(ours.rounds)] == [one.proposed for one in ours.rounds]
    assert {0, 3} <= {one.accepted for one in ours.rounds}
