"""The target's embedding and head, which the drafter shares."""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UserError, require
from pipeline.target.cpu_products import frozen_linear
from pipeline.target.spec import TargetSpec
from pipeline.target.weights import Module, Stored, is_quantised, stored_modules

HEAD_WORDS = re.compile("head|out|unembed")


@dataclass(frozen=True)
class Vocabulary:
    """Not a module, so that it stays out of the optimizer, the checkpoint and the export."""

    embedding: Tensor  # [V, H], as stored
    head: Tensor  # [V, H]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    head_bias: Tensor | None = None  # [V]

    def embed(self, ids: Tensor, scaled: bool) -> Tensor:
        rows = F.embedding(ids, self.embedding)
        return rows * self.embedding_scale if scaled and self.embedding_scale != 1 else rows

    def teacher_logits(self, final_hidden: Tensor) -> Tensor:
        """Turn [N, H] into the target's own logits [N, V]."""
        return self.scale_and_cap(frozen_linear(final_hidden, self.head))

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        """Work in place, and for the teacher only: draft workers add no bias, and neither scale nor cap."""
        if self.head_bias is not None:
            logits.add_(self.head_bias)
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        return logits if self.logit_cap is None else logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)

    @classmethod
    def of(cls, target: TargetSpec, embedding: Tensor, head: Tensor, head_bias: Tensor | None = None) -> "Vocabulary":
        scales = (target.embedding_scale, target.logit_scale, target.logit_cap)
        return cls(embedding.detach(), head.detach(), *scales, head_bias)


@dataclass(frozen=True)
class StoredVocabulary:
    embedding: Stored
    head: Stored
    head_bias: Stored | None

    @property
    def decoder_prefix(self) -> str:
        """How the names of the text model's tensors begin."""
        return re.sub(r"[^.]+\.weight$", "", self.embedding.name)


def locate_vocabulary(target: TargetSpec) -> StoredVocabulary:
    """Find the embedding and the head by their usual names, or else by their shape, from the headers alone."""
    modules = stored_modules(target)
    # What lies in a numbered layer or a prediction module belongs to something else. The shortest name is the model's.
    outer = sorted((name for name in modules if not re.search(r"(^|\.)(\d+|mtp\w*)\.", name)), key=len)
    tables = [name for name in outer if _is_table(modules[name], target)]
    embeddings = [name for name in outer if _last_part(name) == "embed_tokens"]
    embeddings += [name for name in tables if not HEAD_WORDS.search(_last_part(name))]
    heads = [name for name in outer if _last_part(name) == "lm_head"]
    heads += [name for name in tables if HEAD_WORDS.search(_last_part(name))]
    if not embeddings:
        raise UserError(
            f"{target.path} has no embed_tokens.weight, nor any other embedding of {target.vocab_size} by "
            f"{target.hidden_size}. Give a whole causal language model as target.path."
        )
    require(
        heads or target.tied,
        f"{target.path} has no lm_head.weight, and its config does not tie the head to the embedding. "
        "Save the whole causal LM, or set tie_word_embeddings in its config.json if they are tied.",
    )
    head = modules[heads[0]] if heads else {}
    is_tied_with_own_bias = target.tied and head.keys() == {"bias"}
    weights = []
    for name in (embeddings[0], heads[0] if heads and not is_tied_with_own_bias else embeddings[0]):
        module = modules[name]
        stored_as = ", ".join(f"{part} in {tensor.dtype}" for part, tensor in module.items())
        require(
            not is_quantised(module),
            f"The {name} of {target.path} is quantised ({stored_as}), so a drafter cannot share it. "
            "Use a checkpoint that leaves its embedding and head unquantised, as most do.",
        )
        weights.append(module["weight"])
    return StoredVocabulary(embedding=weights[0], head=weights[1], head_bias=head.get("bias"))


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _is_table(module: Module, target: TargetSpec) -> bool:
    return "weight" in module and module["weight"].shape == (target.vocab_size, target.hidden_size)


def load_vocabulary(target: TargetSpec, device: torch.device, dtype: torch.dtype) -> Vocabulary:
    with target.loading():
        stored = locate_vocabulary(target)
        embedding = stored.embedding.read().to(device, dtype)
        head = embedding if stored.head == stored.embedding else stored.head.read().to(device, dtype)
        head_bias = stored.head_bias.read().to(device, dtype) if stored.head_bias else None
    return Vocabulary.of(target, embedding, head, head_bias)
