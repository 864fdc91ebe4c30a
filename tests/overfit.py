"""Fit a drafter to one answer, without Ray or DeepSpeed."""

import torch

from pipeline.training import RowLoss
from tests import tiny


def overfit(drafter, target, prompt, answer, objective, steps=120):
    proposals, ids = drafter.config.proposals, prompt + answer
    row = tiny.whole_row(ids, range(len(prompt), len(ids) - 1), proposals)
    states, totals = (
        target.capture(row.input_ids, drafter.config.taps),
        objective.denominators(row.valid_counts, proposals),
    )
    model, optimizer = RowLoss(drafter, target.vocabulary), torch.optim.AdamW(drafter.parameters(), 1e-2, fused=True)
    for _ in range(steps):
        model(row, *states, objective, totals)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
