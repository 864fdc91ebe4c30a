"""Everything that the method authors' own code computed from the files in tests/golden."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.losses.dense import dense_statistics
from pipeline.losses.passes import TorchPasses
from pipeline.losses.terms import SLOT_TERMS, Objective, SlotStatistics, dpace_weights, e2e_tv
from tests import tiny

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def test_capture_and_teacher():
    golden = tiny.golden_sequence()
    features, final_hidden = tiny.target().capture(golden["input_ids"].numpy(), (0, 2, 4))
    assert_close(features, golden["features"], **CLOSE)
    assert_close(final_hidden, golden["final_hidden"], **CLOSE)
    assert_close(tiny.vocabulary().teacher_logits(final_hidden), golden["target_logits"], **CLOSE)


@pytest.mark.parametrize("name", tiny.GOLDEN_DRAFTS)
def test_logits(name):
    drafter = tiny.golden_drafter(name)
    golden = tiny.golden_sequence()
    expected = load_file(tiny.GOLDEN / "expected" / f"{name}.safetensors")
    batch = tiny.whole_batch(golden["input_ids"].tolist(), golden["anchors"].tolist(), drafter.config.proposals)
    assert batch.valid(drafter.config.proposals).all()
    assert_close(tiny.block_logits(drafter, batch, golden["features"]), expected["logits"], **CLOSE)
    hidden = drafter(batch, golden["features"], tiny.vocabulary())
    previous = golden["input_ids"][batch.slot_indices(drafter.config.proposals)]
    assert_close(drafter.confidence(hidden, previous), expected.get("confidence_logit"), **CLOSE)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("name", tiny.GOLDEN_DRAFTS)
def test_greedy_proposals(name, batch_size):
    requests = [Request(prompt) for prompt in tiny.prompts()]
    generations = tiny.decoder().decode(requests, DecodeOptions(24, batch_size=batch_size), tiny.golden_drafter(name))
    for ours, expected in zip(generations, tiny.read_lines(tiny.GOLDEN / "expected" / f"{name}.jsonl"), strict=True):
        assert ours.output_ids == expected["output_ids"]
        assert [vars(one) for one in ours.rounds[: len(expected["rounds"])]] == expected["rounds"]


def by_autograd(golden, total):
    logits = golden["student_logits"].clone().requires_grad_()
    values, loss = total(dense_statistics(logits, golden["teacher_logits"], golden["labels"], 10))
    return values, torch.autograd.grad(loss, logits)[0]


def by_closed_form(golden, total):
    logits, teacher = (golden[name].flatten(0, 1).clone() for name in ("student_logits", "teacher_logits"))
    passes = TorchPasses(logits, teacher, torch.arange(len(logits)), golden["labels"].flatten(), 10)
    statistics = passes.statistics().view(4, *golden["labels"].shape).requires_grad_()
    values, loss = total(SlotStatistics(*statistics))
    slopes = torch.autograd.grad(loss, statistics)[0]
    return values, passes.gradient(slopes.flatten(1)).view(golden["student_logits"].shape)


@pytest.mark.parametrize("method", [by_autograd, by_closed_form])
@pytest.mark.parametrize("term", [*SLOT_TERMS, "e2e_tv"])
def test_losses_and_gradients(term, method):
    golden = load_file(tiny.GOLDEN / "losses.safetensors")
    valid = golden["valid"].bool()
    name = term.replace("topk", "top10")

    def total(slots):
        if term == "e2e_tv":
            mean = e2e_tv(slots.overlap, valid).mean()
            return mean[None], mean
        values = SLOT_TERMS[term](slots, Objective({term: 1}))
        return values, (values * valid).sum()

    values, gradient = method(golden, total)
    assert_close(values, golden[name], **CLOSE)
    assert_close(gradient, golden[f"{name}_grad"], **CLOSE)


def test_dpace_weights():
    golden = load_file(tiny.GOLDEN / "losses.safetensors")
    weights = dpace_weights(golden["ce"], torch.ones(5, 4, dtype=torch.bool), 0.5)
    assert_close(weights, golden["dpace_weights_full_block"], **CLOSE)
