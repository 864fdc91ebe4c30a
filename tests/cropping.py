"""Hold an engine's cropped captures against whole samples in Transformers, by what they do to training."""

import numpy as np
import torch
from torch.testing import assert_close

from actors.target_worker import TargetWorker
from pipeline.blocks import Crop, MicroBatch
from pipeline.losses.terms import Objective
from pipeline.training.loss import MicroBatchLoss
from tests import tiny

WINDOW = 6
# With chunks of 8 or 32 tokens: spans that begin a sample, cross chunks, share one, and leave whole ones out.
SUPERVISED = {150: [(2, 6), (29, 41), (52, 55), (62, 64), (130, 146)], 70: [(66, 70)]}


def loss_and_gradients(drafter, vocabulary, batch, states):
    objective = Objective(terms={"lk_hybrid": 1})
    totals = objective.denominators(batch.valid_counts, drafter.config.proposals)
    loss, _ = MicroBatchLoss(drafter, vocabulary)(batch, *states, objective, totals)
    return [loss, *torch.autograd.grad(loss, list(drafter.parameters()))]


def assert_cropped_captures_train_as_whole_ones(pool, model, taps):
    random = np.random.default_rng(0)
    whole, crops = [], []
    for length, spans in SUPERVISED.items():
        ids = random.integers(0, 44, length)
        supervised = np.isin(np.arange(length), np.r_[tuple(slice(*span) for span in spans)])
        whole.append(MicroBatch.of_sample(ids, supervised, np.flatnonzero(supervised[:-1] & supervised[1:]), 3))
        crops.append(Crop.around(ids, supervised, WINDOW - 1))
    states = pool.result(pool.submit(TargetWorker.capture, crops))[1].tensors()
    assert len(states[0]) == 6 + 17 + 8 + 7 + 21 + 9
    cropped = MicroBatch.join(list(map(MicroBatch.cropped, whole, crops)))
    all_states = list(map(torch.cat, zip(*(model.capture(crop.input_ids, taps) for crop in crops), strict=True)))
    for kind in tiny.KINDS:
        drafter = tiny.random_drafter(kind, target_spec=model.spec, taps=taps, sliding_window=WINDOW)
        expected = loss_and_gradients(drafter, model.vocabulary, MicroBatch.join(whole), all_states)
        assert_close(loss_and_gradients(drafter, model.vocabulary, cropped, states), expected, atol=2e-4, rtol=1e-3)
