"""The operations that a micro-batch needs, and what a GPU can do: the two sides of the MFU."""

import numpy as np
import torch

from pipeline.attention.rule import VisibleKeys

# Dense bf16, as published, by a part of the card's name. The first that matches counts.
PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165e12,
}


def peak_flops(card):
    return next((peak for name, peak in PEAKS.items() if name in card), None)


def product_flops(drafter, batch):
    """Count each linear layer forward and backward, and the frozen head for valid slots and once for each teacher."""
    config = drafter.config
    tokens = len(batch.input_ids)
    valid = batch.valid(config.proposals)
    positions = len(batch.anchors) * config.block_size
    teachers = len(np.unique(batch.slot_indices(config.proposals)[valid]))
    total = (2 * int(valid.sum()) + teachers) * config.vocab_size * config.hidden_size
    for name, module in drafter.named_modules():
        if not isinstance(module, torch.nn.Linear):
            continue
        if name == "fc":  # the features need no gradient
            rows = 2 * tokens
        elif name.startswith("layers."):
            rows = 3 * (positions + tokens * name.endswith(("k_proj", "v_proj")))
        else:
            rows = 3 * int(valid.sum())
        total += rows * module.weight.numel()
    return 2 * total


def attention_flops(config, batch):
    """Count two products forward and four backward, over the pairs that each layer's mask leaves visible."""
    pairs = 0
    for rule in config.rules:
        keys = VisibleKeys.of(rule, batch, config.block_size)
        pairs += int((keys.context_stop - keys.context_first + keys.own_stop - keys.own_first).sum())
    return 2 * 6 * pairs * config.num_attention_heads * config.head_dim
