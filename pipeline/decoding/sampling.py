"""Draw tokens, and verify proposals so that the result follows the target exactly."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def distribution(self, logits: Tensor) -> Tensor:
        """Return probabilities [V], after temperature, then top-k, then top-p. Not for greedy decoding."""
        logits = (logits.float() - logits.max()) / self.temperature
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        probabilities = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            probabilities[order[ranked.cumsum(0) - ranked >= self.top_p]] = 0
            probabilities /= probabilities.sum()
        return probabilities


class Sampler:
    """One sequence's choices. Each has its own random stream, so that batching does not change its output."""

    def __init__(self, sampling: Sampling, seed: int) -> None:
        self._sampling = sampling
        self._random = torch.Generator().manual_seed(seed)

    def choose(self, logits: Tensor) -> tuple[int, Tensor | None]:
        """Return a token and, unless greedy, the distribution that it was drawn from."""
        if self._sampling.greedy:
            return int(logits.argmax()), None
        distribution = self._sampling.distribution(logits)
        return self._draw(distribution), distribution

    def verify(self, logits: Tensor, proposal: int, drawn_from: Tensor | None) -> int:
        """Return the target's token at one position: the proposal if it is accepted, and another token if not."""
        if drawn_from is None:
            return int(logits.argmax())
        target = self._sampling.distribution(logits)
        if self._uniform() * float(drawn_from[proposal]) < float(target[proposal]):
            return proposal
        residual = (target - drawn_from).clamp_(min=0)
        return self._draw(residual if residual.any() else target)

    def _uniform(self) -> float:
        return float(torch.rand((), dtype=torch.float64, generator=self._random))

    def _draw(self, weights: Tensor) -> int:
        total = weights.cumsum(0, dtype=torch.float64)
        return int(torch.searchsorted(total, total[-1] * self._uniform(), right=True))
