"""The drafter's part of one round of decoding, for one request: DFly beside DSpark."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from pipeline.attention.cache import CacheStep, KVCache
from pipeline.bench.measure import Work, compare
from pipeline.bench.shapes import PROPOSALS, Problem
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.dfly import DFlyConfig, with_narrow_correction
from pipeline.drafters.dspark import DSparkConfig
from pipeline.drafters.proposing import ProposalHead
from pipeline.drafters.registry import build_drafter

ROUNDS = 10  # in one timing


@torch.no_grad()
def _rounds(config: DrafterConfig, problem: Problem) -> Work:
    device = problem.device
    drafter = build_drafter(config).to(device, problem.dtype)
    head = ProposalHead(drafter, problem.vocabulary)
    context = problem.shape.tokens - PROPOSALS - 1
    cache = KVCache(1, problem.shape.tokens + config.block_size)
    drafter.remember(problem.features[None, :context], CacheStep(cache, 0, np.array([0]), context, device))

    @torch.no_grad()
    def work() -> None:
        for _ in range(ROUNDS):
            verified = CacheStep(cache, 0, np.array([context]), PROPOSALS + 1, device)
            drafter.remember(problem.features[None, context:], verified)
            token = torch.ones(1, dtype=torch.long, device=device)
            block = CacheStep(cache, 0, np.array([problem.shape.tokens]), config.block_size, device)
            scores_of = head.for_block(drafter.draft(token, block, problem.vocabulary))
            for slot in range(PROPOSALS):
                token = scores_of(slot, token).argmax(-1)

    return work


def measure_rounds(problem: Problem, repeats: int) -> dict[str, Any]:
    shared = asdict(problem.config)
    configs = {
        "dspark": DSparkConfig(**shared),
        "dfly": with_narrow_correction(DFlyConfig(**shared)),
        "dfly_wide": DFlyConfig(**shared),
    }
    costs = compare({name: _rounds(config, problem) for name, config in configs.items()}, problem.device, repeats)
    seconds = {name: cost["seconds"] / ROUNDS for name, cost in costs.items()}
    return {
        "seconds": seconds,
        "dfly_ratio": seconds["dfly"] / seconds["dspark"],
        "dfly_wide_ratio": seconds["dfly_wide"] / seconds["dspark"],
    }
