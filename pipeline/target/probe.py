"""The start-up check that what we compute from a target is what the target computes."""

import numpy as np
import torch
from torch import Tensor

from pipeline.blocks import Ints
from pipeline.errors import require
from pipeline.target.spec import TargetSpec


def probe_tokens(target: TargetSpec) -> Ints:
    return (np.arange(1, 17) * 37) % min(target.vocab_size, 2000)


def check_close(ours: Tensor, theirs: Tensor, dtype: torch.dtype, what: str) -> None:
    """Compare logits or log-probabilities [T, n], which may differ by a constant in each row."""
    ours, theirs = (values.float() - values.float().mean(-1, keepdim=True) for values in (ours.cpu(), theirs.cpu()))
    error = float((ours - theirs).norm() / theirs.norm())
    require(
        error < (1e-3 if dtype == torch.float32 else 5e-2),
        f"{what} gives logits that differ from the target's own by {error:.1%}. blockdraft cannot reproduce this "
        "target, and a drafter trained on it would learn the wrong thing. Use a family listed in docs/targets.md.",
    )
