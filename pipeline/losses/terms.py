"""The loss terms. Each is a function of four numbers per slot, which either head supplies."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass
from itertools import accumulate
from operator import mul

import numpy as np
import torch
from torch import Tensor

from pipeline.blocks import Ints
from pipeline.errors import require
from pipeline.options import option


@dataclass(frozen=True)
class SlotStatistics:
    """All [A, K] in fp32, with p the teacher's distribution and q the drafter's."""

    ce: Tensor  # -log q(label)
    kl: Tensor  # sum of p (log p - log q)
    top_kl: Tensor  # the same over the teacher's likeliest tokens
    overlap: Tensor  # alpha, the sum of min(p, q)


def _lk_hybrid(slots: SlotStatistics, objective: "Objective") -> Tensor:
    mix = torch.exp(-objective.eta * slots.overlap.detach())
    return mix * slots.kl + (1 - mix) * (1 - slots.overlap)


SLOT_TERMS: dict[str, Callable[[SlotStatistics, "Objective"], Tensor]] = {
    "ce": lambda slots, _: slots.ce,
    "kl": lambda slots, _: slots.kl,
    "kl_topk": lambda slots, _: slots.top_kl,
    "tv": lambda slots, _: 1 - slots.overlap,
    "lk_hybrid": _lk_hybrid,
    "lk_alpha": lambda slots, _: -slots.overlap.clamp(min=1e-30).log(),
}
TERMS = (*SLOT_TERMS, "e2e_tv")


def e2e_tv(overlap: Tensor, valid: Tensor) -> Tensor:
    """Return [A]: one minus the expected share of a block's valid proposals that is accepted."""
    # Not cumprod, whose backward pass stops the GPU to look for zeros.
    survival = torch.stack(list(accumulate((overlap * valid).unbind(1), mul)), 1)
    return valid[:, 0] * (1 - survival.sum(1) / valid.sum(1).clamp(min=1))


def dpace_weights(ce: Tensor, valid: Tensor, smoothing: float) -> Tensor:
    """Return [A, K]: how much of the block's expected accepted length hangs on each slot."""
    confidence = (1 - smoothing) * torch.exp(-ce.detach()) + smoothing
    return (confidence * valid).cumprod(1).flip(1).cumsum(1).flip(1)


@dataclass(frozen=True)
class Denominators:
    """Totals over a whole optimizer step, so that packing and the number of ranks do not change the update."""

    blocks: float
    slots: float
    decay: float


@dataclass(frozen=True)
class Objective:
    terms: dict[str, float] = option(MISSING, "The weight of each term in this stage's loss, as `terms.TERM`")
    weighting: str = option(
        "dpace",
        "How the loss weights a block's positions: `dpace` by their effect on the accepted length, or `decay` by "
        "their distance",
    )
    own_terms: dict[str, float] = option(
        dict, "The weights of DSpark's `confidence` loss and DFlash2's `selector` loss. Unset: 1"
    )
    eta: float = option(
        3.0, "How fast the `lk_hybrid` loss turns from KL divergence to total variation as the drafter improves"
    )
    dpace_smoothing: float = option(0.5, "For `weighting=dpace`: the least confidence that a position is counted with")
    decay_gamma: float | None = option(
        None,
        "For `weighting=decay`: the positions over which the weight falls by a factor of e. Unset: by the number of "
        "proposals",
    )
    top_k: int = option(10, "How many of the target's likeliest tokens the `kl_topk` loss sums over")

    def __post_init__(self) -> None:
        for name, weight in self.terms.items():
            require(name in TERMS, f"schedule: there is no loss term '{name}'. Choose from {', '.join(TERMS)}.")
            require(weight >= 0, f"schedule: the weight of {name} is {weight}. Set it to 0 or more.")
        require(any(self.terms.values()), "schedule: a stage has no term. Give one of them a weight above 0.")
        require(self.weighting in ("dpace", "decay"), f"schedule: weighting is '{self.weighting}'. Use dpace or decay.")
        require(0 <= self.dpace_smoothing <= 1, "schedule: dpace_smoothing must be between 0 and 1.")
        require(self.top_k > 0 and self.eta >= 0, "schedule: top_k must be above 0, and eta 0 or more.")
        require(self.decay_gamma is None or self.decay_gamma > 0, "schedule: decay_gamma must be above 0, or unset.")

    @property
    def teacher_top_k(self) -> int:
        """How many of the teacher's likeliest tokens the head must single out."""
        return self.top_k if self.terms.get("kl_topk") else 0

    def decay_weights(self, valid: Tensor) -> Tensor:
        proposals = valid.shape[1]
        gamma = self.decay_gamma or float(np.interp(proposals, (7, 15), (4, 7)))
        return torch.exp(-torch.arange(proposals, device=valid.device) / gamma) * valid

    def denominators(self, valid_counts: Ints, proposals: int) -> Denominators:
        """Total them from the count of valid proposals in every block of the step."""
        valid = torch.arange(proposals) < torch.tensor(valid_counts)[:, None]
        decay = self.decay_weights(valid).double().sum()
        return Denominators(blocks=float(valid[:, 0].sum()), slots=float(valid.sum()), decay=float(decay))

    def evaluate(self, slots: SlotStatistics, valid: Tensor, totals: Denominators) -> tuple[Tensor, dict[str, Tensor]]:
        """Return these blocks' share of the step's loss, and of each term in use."""
        if self.weighting == "dpace":
            weights = dpace_weights(slots.ce, valid, self.dpace_smoothing) / totals.slots
        else:
            weights = self.decay_weights(valid) / totals.decay
        values = {}
        for name in (name for name, weight in self.terms.items() if weight):
            if name == "e2e_tv":
                values[name] = e2e_tv(slots.overlap, valid).sum() / totals.blocks
            else:
                values[name] = (SLOT_TERMS[name](slots, self) * weights).sum()
        loss = torch.stack([self.terms[name] * value for name, value in values.items()]).sum()
        return loss, {name: value.detach() for name, value in values.items()}
