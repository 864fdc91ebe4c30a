"""What goes into a head and what comes out, for the dense head and the fused one alike."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from pipeline.target.vocabulary import Vocabulary


@dataclass(frozen=True)
class HeadInput:
    """Logits are `head · hidden`, plus `bias_weight · bias_latent` for drafters with a low-rank bias."""

    hidden: Tensor  # [..., H]
    bias_latent: Tensor | None = None  # [..., rank]
    bias_weight: Tensor | None = None  # [V, rank]

    def logits(self, vocabulary: Vocabulary) -> Tensor:
        return self.add_bias(F.linear(self.hidden, vocabulary.head))

    def add_bias(self, logits: Tensor) -> Tensor:
        if self.bias_latent is None or self.bias_weight is None:
            return logits
        return logits + F.linear(self.bias_latent, self.bias_weight)


@dataclass(frozen=True)
class HeadOutput:
    loss: Tensor  # the micro-batch's share of the step's loss
    terms: dict[str, Tensor]  # the same for each term before its weight, detached
    overlap: Tensor  # [A, K] detached; zero at invalid slots
    candidate_ids: Tensor  # [A, K, candidates]: the best tokens, the weakest giving way to a missing label
    candidate_logits: Tensor  # [A, K, candidates], differentiable


def best_with_label(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the ids [..., count] of the best tokens. Where the label is missing, it replaces the weakest."""
    if count == 0:
        return labels[..., None][..., :0]
    ids = logits.topk(count).indices
    ids[..., -1] = ids[..., -1].where((ids == labels[..., None]).any(-1), labels)
    return ids
