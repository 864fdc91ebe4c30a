"""The matrix products that a part cannot do without, each as one large call into memory that is already there."""

import numpy as np
import torch

from pipeline.bench.measure import Work
from pipeline.bench.shapes import PROPOSALS, Problem

Product = tuple[int, int, int]  # [m, k] by [k, n]
MAX_ROWS = 4096  # products are no faster beyond this, and their outputs would fill the memory


def head_products(problem: Problem) -> list[Product]:
    valid = problem.batch.valid(PROPOSALS)
    (vocab, hidden) = problem.vocabulary.head.shape
    slots = int(valid.sum())
    teachers = len(np.unique(problem.batch.slot_indices(PROPOSALS)[valid]))
    return [(slots, hidden, vocab), (teachers, hidden, vocab), (slots, vocab, hidden)]


def attention_products(problem: Problem) -> list[Product]:
    """List two forward and four backward, over as many pairs as the mask leaves visible."""
    config = problem.config
    anchors = problem.batch.anchors
    queries = len(anchors) * config.block_size * config.num_attention_heads
    keys = int(anchors.mean()) + config.block_size
    return [(queries, config.head_dim, keys), (queries, keys, config.head_dim)] * 3


def step_products(problem: Problem) -> list[Product]:
    tokens = problem.shape.tokens
    positions = len(problem.batch.anchors) * problem.config.block_size
    products = head_products(problem) + attention_products(problem) * problem.shape.layers
    for name, module in problem.drafter.named_modules():
        if isinstance(module, torch.nn.Linear):
            count = tokens if name == "fc" else positions
            if name.endswith(("k_proj", "v_proj")):
                count += tokens
            inputs = module.in_features
            outputs = module.out_features
            products += [(count, inputs, outputs), (outputs, count, inputs)]
            products += [] if name == "fc" else [(count, outputs, inputs)]
    return products


def floor(problem: Problem, products: list[Product]) -> Work:
    calls = [(min(MAX_ROWS, m - start), k, n) for m, k, n in products for start in range(0, m, MAX_ROWS)]
    sizes = np.array([(m * k, k * n, m * n) for m, k, n in calls]).max(0)
    left, right, out = (problem.random(int(size)) for size in sizes)

    def work() -> None:
        for m, k, n in calls:
            torch.mm(left[: m * k].view(m, k), right[: k * n].view(k, n), out=out[: m * n].view(m, n))

    return work
