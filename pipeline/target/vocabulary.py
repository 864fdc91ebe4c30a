"""The target's embedding and head, which the drafter shares."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UserError, require
from pipeline.target.spec import TargetSpec
from pipeline.target.weights import read_weight, weight_files


@dataclass(frozen=True)
class Vocabulary:
    """Not a module, so that it stays out of the optimizer, the checkpoint and the export."""

    embedding: Tensor  # [V, H], as stored
    head: Tensor  # [V, H]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def embed(self, ids: Tensor, scaled: bool) -> Tensor:
        rows = F.embedding(ids, self.embedding)
        return rows * self.embedding_scale if scaled and self.embedding_scale != 1 else rows

    def teacher_logits(self, final_hidden: Tensor) -> Tensor:
        """Turn [N, H] into the target's own logits [N, V]."""
        return self.scale_and_cap(final_hidden @ self.head.T)

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        """Work in place, and for the teacher only: draft workers do neither."""
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        return logits if self.logit_cap is None else logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)

    @classmethod
    def of(cls, target: TargetSpec, embedding: Tensor, head: Tensor) -> "Vocabulary":
        return cls(embedding.detach(), head.detach(), target.embedding_scale, target.logit_scale, target.logit_cap)


def locate_vocabulary(target: TargetSpec) -> list[tuple[str, str]]:
    """Find the (file, tensor name) of the embedding and of the head, from the headers alone."""
    files = weight_files(target)

    def find(ending: str) -> str | None:
        return min((name for name in files if f".{name}".endswith(ending)), key=len, default=None)

    embedding = find(".embed_tokens.weight")
    head = find(".lm_head.weight")
    if embedding is None:
        raise UserError(f"{target.path} has no embed_tokens.weight. Use a Llama-style decoder as target.path.")
    require(
        head or target.tied,
        f"{target.path} has no lm_head.weight, and its config does not tie the head to the embedding. "
        "Save the whole causal LM, or set tie_word_embeddings in its config.json if they are tied.",
    )
    require(
        not any(name.endswith("lm_head.bias") for name in files),
        f"The head of {target.path} has a bias, which draft workers leave out. Use a target without one.",
    )
    return [(files[name], name) for name in (embedding, head or embedding)]


def load_vocabulary(target: TargetSpec, device: torch.device, dtype: torch.dtype) -> Vocabulary:
    places = locate_vocabulary(target)
    tensors = {name: read_weight(file, name).to(device, dtype) for file, name in set(places)}
    return Vocabulary.of(target, *(tensors[name] for _, name in places))
