"""What DFly's models for the engines share with ours. A server imports this, so it needs nothing but torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.drafters.swiglu import SwiGLU

STORED_NAMES = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}


def mix_taps(fusion_logits: Tensor, features: Tensor) -> Tensor:
    """Mix features [..., taps, H] by the logits [layers, taps] into [..., layers, H]."""
    by_token = features.flatten(0, -3)
    # `@` would fold the tokens into one product with millions of rows and five columns, which a GPU does badly.
    mixtures = torch.bmm(fusion_logits.softmax(-1).expand(len(by_token), -1, -1), by_token)
    return mixtures.unflatten(0, features.shape[:-2])


class HiddenCorrection(SwiGLU):
    def __init__(self, config: Any) -> None:
        """`config` is ours, or an engine's own reading of config.json."""
        hidden = config.hidden_size
        super().__init__(2 * hidden, config.hidden_correction_intermediate_size or hidden, hidden)
        self.hidden_norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.embed_norm = nn.RMSNorm(hidden, config.rms_norm_eps)

    @property
    def is_narrow(self) -> bool:
        """Whether the head times `down_proj` is worth keeping: it is at most half as large as the head."""
        return 2 * self.down_proj.in_features <= self.down_proj.out_features

    def latent(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        return self.activations(torch.cat([self.hidden_norm(hidden), self.embed_norm(previous_embedding)], -1))

    def change(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        return self.down_proj(self.latent(hidden, previous_embedding))


class CorrectionOfLogits:
    """For engines: what the correction adds to the logits. The head is linear, so a narrow one folds into it."""

    def __init__(self, correction: HiddenCorrection, head: Callable[[Tensor], Tensor]) -> None:
        self._correction = correction
        self._head = head
        self._folded = head(correction.down_proj.weight.T.contiguous()) if correction.is_narrow else None  # [width, V]

    def __call__(self, hidden: Tensor, previous_embedding: Tensor) -> Tensor:
        if self._folded is None:
            return self._head(self._correction.change(hidden, previous_embedding))
        return self._correction.latent(hidden, previous_embedding).to(self._folded.dtype) @ self._folded
