"""What the golden vectors leave open: slot weights, denominators, the drafters' own losses and the schedule."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pipeline.losses.terms import Objective, SlotStatistics, dpace_weights, e2e_tv
from pipeline.training.loss import MicroBatchLoss
from pipeline.training.schedule import learning_rate
from tests import runs, tiny


@pytest.mark.parametrize(("proposals", "gamma"), [(3, 4), (7, 4), (11, 5.5), (15, 7)])
def test_decay_weights(proposals, gamma):
    weights = Objective({"ce": 1}).decay_weights(torch.ones(1, proposals, dtype=torch.bool))
    assert weights[0].tolist() == pytest.approx([math.exp(-k / gamma) for k in range(proposals)])


def test_dpace_counts_valid_slots_only():
    weights = dpace_weights(-torch.tensor([[0.2, 0.6, 0.9]]).log(), torch.tensor([[True, True, False]]), 0.5)
    assert weights[0].tolist() == pytest.approx([0.6 + 0.6 * 0.8, 0.6 * 0.8, 0])


def test_e2e_tv_has_the_right_gradient_at_an_overlap_of_zero():
    overlap = torch.tensor([[0.5, 0.0, 0.8, 0.9]], requires_grad=True)
    loss = e2e_tv(overlap, torch.tensor([[True, True, True, False]]))
    loss.backward()
    assert loss.item() == pytest.approx(1 - 0.5 / 3)
    assert overlap.grad[0].tolist() == pytest.approx([-1 / 3, -(0.5 + 0.5 * 0.8) / 3, 0, 0])


@pytest.mark.parametrize(("weighting", "expected"), [("decay", 1.0), ("dpace", (2 + 1 + 1) / 3)])
def test_each_term_has_its_own_denominator(weighting, expected):
    objective = Objective({"kl": 2, "e2e_tv": 1}, weighting)
    valid = torch.tensor([[True, True], [True, False]])
    zeros = torch.zeros(2, 2)
    ones = torch.ones(2, 2)
    loss, terms = objective.evaluate(
        SlotStatistics(zeros, ones, zeros, zeros), valid, objective.denominators(np.array([2, 1]), 2)
    )
    assert (terms["kl"].item(), terms["e2e_tv"].item(), loss.item()) == pytest.approx((expected, 1, 2 * expected + 1))


@pytest.mark.parametrize("term", ["lk_hybrid", "e2e_tv"])
def test_the_confidence_loss_is_on_in_every_stage(term):
    drafter = tiny.random_drafter("dspark")
    batch = tiny.random_batch()
    objective = Objective({term: 1})
    features, final_hidden = tiny.random_states(batch)
    loss, figures = MicroBatchLoss(drafter, tiny.vocabulary())(
        batch, features, final_hidden, objective, objective.denominators(batch.valid_counts, 3)
    )

    teachers = batch.slot_indices(3)
    p = (final_hidden[teachers] @ tiny.vocabulary().head.T).softmax(-1)
    overlap = torch.minimum(p, tiny.block_logits(drafter, batch, features).softmax(-1)).sum(-1).detach()
    logit = drafter.confidence(drafter(batch, features, tiny.vocabulary()), torch.tensor(batch.input_ids[teachers]))
    weights = torch.exp(-torch.arange(3) / 4) * torch.tensor(batch.valid(3))
    expected = (F.binary_cross_entropy(logit.sigmoid(), overlap, reduction="none") * weights).sum() / weights.sum()
    assert_close(figures["loss_confidence"], expected)
    assert_close(loss, figures[f"loss_{term}"] + expected)


def test_the_default_schedule_and_its_one_override():
    schedule = runs.settings("schedule.stages.e2e_tv.terms.ce=1").schedule
    assert [schedule.span_at(step, 100).name for step in range(100)] == ["lk"] * 85 + ["e2e_tv"] * 15
    assert [schedule.span_at(step, 2).name for step in range(2)] == ["lk", "e2e_tv"]
    first, second = schedule.stages.values()
    assert (first.terms, first.weighting, second.terms) == ({"lk_hybrid": 1}, "dpace", {"e2e_tv": 1, "ce": 1})


def test_the_rate_warms_up_and_decays():
    rates = [learning_rate(step, 100, 1.0, 0.04) for step in range(100)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[52] == pytest.approx(0.5)
    assert 0 < rates[-1] < 1e-3
