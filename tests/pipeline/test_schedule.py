"""Each stage's rate, and the head over the frequent tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.losses.dense import dense_head
from pipeline.losses.terms import Objective
from pipeline.training.frequent_head import frequent_tokens, needs_whole_head
from pipeline.training.loss import MicroBatchLoss
from pipeline.training.schedule import Schedule, Stage, learning_rate
from tests import tiny

LK = {"lk_hybrid": 1.0}


def test_each_stage_holds_its_rate_and_then_falls_to_the_next():
    first = Stage(terms=LK, share=0.6, cooldown=0.5)
    schedule = Schedule({"a": first, "b": Stage(terms=LK, share=0.4, rate=0.4, cooldown=1)})
    rates = [learning_rate(step, 10, 2.0, 0.2, schedule) for step in range(10)]
    assert rates == pytest.approx([1, 2, 2, 2, 1.6, 1.2, 0.8, 0.6, 0.4, 0.2])
    assert [span.name for span in schedule.spans(1)] == ["a"]
    assert learning_rate(0, 1, 2.0, 0.2, schedule) == 2


def test_the_frequent_tokens_cover_the_answers_and_always_hold_the_stop_tokens():
    counts = np.zeros(10_000, np.int64)
    counts[5000:6500] = 100
    counts[7000:9000] = 1
    tokens = frequent_tokens(counts, 0.98, tiny.spec())
    assert len(tokens) == 2048
    assert {*tiny.spec().stop_ids, *range(5000, 6500)} <= set(tokens)
    assert frequent_tokens(np.ones(10_000, np.int64), 0.98, tiny.spec()) is None
    assert [needs_whole_head(step, 20, Objective(LK)) for step in (0, 17, 18)] == [False, False, True]
    assert needs_whole_head(0, 20, Objective({**LK, "ce": 0.1}))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_frequent_head_is_the_whole_one_with_the_other_tokens_ruled_out(kind):
    tokens = np.random.default_rng(0).permutation(48)[:30]
    batch = tiny.random_batch()
    batch = replace(batch, input_ids=tokens[batch.input_ids % 30])
    states = tiny.random_states(batch)
    objective = Objective(LK)
    totals = objective.denominators(batch.valid_counts, 3)
    drafter = tiny.random_drafter(kind)
    ruled_out = torch.full((48,), -1e4).index_fill(0, torch.tensor(tokens), 0)

    def masked_head(inputs, batch, final_hidden, vocabulary, *rest):
        latent = torch.ones(*inputs.hidden.shape[:2], 1)
        weight = ruled_out[:, None]
        if inputs.bias_latent is not None:
            latent = torch.cat([inputs.bias_latent, latent], -1)
            weight = torch.cat([inputs.bias_weight, weight], -1)
        inputs = replace(inputs, bias_latent=latent, bias_weight=weight)
        return dense_head(inputs, batch, final_hidden, replace(vocabulary, head_bias=ruled_out), *rest)

    ours, _ = MicroBatchLoss(drafter, tiny.vocabulary(), frequent_tokens=tokens)(
        batch, *states, objective, totals, False
    )
    expected, _ = MicroBatchLoss(drafter, tiny.vocabulary(), masked_head)(batch, *states, objective, totals)
    assert_close(ours, expected)
    gradients = [torch.autograd.grad(loss, list(drafter.parameters())) for loss in (ours, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)
