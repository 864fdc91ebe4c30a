"""Fit a drafter to one answer, without Ray or DeepSpeed."""

import torch

from pipeline.training.loss import MicroBatchLoss
from tests import tiny


def overfit(drafter, target, prompt, answer, objective, steps=120):
    proposals = drafter.config.proposals
    ids = prompt + answer
    batch = tiny.whole_batch(ids, range(len(prompt), len(ids) - 1), proposals)
    states = target.capture(batch.input_ids, drafter.config.taps)
    totals = objective.denominators(batch.valid_counts, proposals)
    model = MicroBatchLoss(drafter, target.vocabulary)
    optimizer = torch.optim.AdamW(drafter.parameters(), 1e-2, fused=True)
    for _ in range(steps):
        model(batch, *states, objective, totals)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
