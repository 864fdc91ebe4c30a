"""What every registered drafter must do. A new one is tested here without being named."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.losses.terms import Objective
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.training.loss import MicroBatchLoss
from tests import tiny

pytestmark = pytest.mark.parametrize("kind", tiny.KINDS)


@torch.no_grad()
def test_the_decoder_proposes_what_training_scores_highest(kind):
    drafter = tiny.random_drafter(kind)
    shared = tiny.vocabulary()
    prompt = tiny.prompts()[0]
    (generation,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(16), drafter)
    ids = np.array(prompt + generation.output_ids)
    features, _ = tiny.target().capture(ids, drafter.config.taps)
    anchor = len(prompt)
    assert len(generation.rounds) > 3
    for one in generation.rounds:
        hidden = drafter(tiny.whole_batch(ids, [anchor], len(one.proposed)), features, shared)[0]
        previous = torch.tensor([ids[anchor], *one.proposed[:-1]])
        logits = drafter.head_input(hidden, previous, shared).logits(shared)
        assert drafter.rerank(logits, hidden, previous).argmax(-1).tolist() == one.proposed
        anchor += one.accepted + 1


def test_every_parameter_gets_a_gradient(kind):
    drafter = tiny.random_drafter(kind)
    batch = tiny.random_batch()
    objective = Objective({"lk_hybrid": 1})
    totals = objective.denominators(batch.valid_counts, drafter.config.proposals)
    loss, _ = MicroBatchLoss(drafter, tiny.vocabulary())(batch, *tiny.random_states(batch), objective, totals)
    loss.backward()
    assert [name for name, weight in drafter.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_an_export_is_read_back_as_the_same_drafter(kind, tmp_path):
    drafter = tiny.random_drafter(kind)
    write_drafter(tmp_path, drafter, torch.float32)
    read = read_drafter(str(tmp_path), tiny.spec())
    assert read.config == drafter.config
    assert_close(read.state_dict(), drafter.state_dict(), atol=0, rtol=0)
