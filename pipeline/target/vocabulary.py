"""The target's embedding and head, which the drafter shares."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UserError, require
from pipeline.files import object_in
from pipeline.hub import ModelFiles
from pipeline.target.config import TargetConfig
from pipeline.target.contents import WEIGHT_INDEX, WEIGHTS
from pipeline.target.cpu_products import linear
from pipeline.target.quantisation import Quantisation
from pipeline.target.spec import TargetSpec
from pipeline.target.weights import (
    SCALED,
    Module,
    Stored,
    beside_the_weight,
    is_quantised,
    is_scaled,
    read_matrix,
    stored_modules,
)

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
        return self.scale_and_cap(linear(final_hidden, self.head))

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
    head: Module | None  # unless it is the embedding
    head_bias: Stored | None

    @property
    def decoder_prefix(self) -> str:
        """How the names of the text model's tensors begin."""
        return re.sub(r"[^.]+\.weight$", "", self.embedding.name)


def locate_vocabulary(target: TargetSpec) -> StoredVocabulary:
    """Find the embedding and the head by their usual names, or else by their shape, from the headers alone."""
    modules = stored_modules(target)
    outer = _outer(modules)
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
    _require_head(target, bool(heads))
    embedding = modules[embeddings[0]]
    _require_readable(target, embeddings[0], not is_quantised(embedding))
    head = modules[heads[0]] if heads else {}
    if target.tied and head.keys() <= {"bias"}:
        return StoredVocabulary(embedding["weight"], None, head.get("bias"))
    _require_readable(target, heads[0], not is_quantised(head) or is_scaled(head, target.hidden_size))
    return StoredVocabulary(embedding["weight"], head, head.get("bias"))


def foresee_vocabulary(target: TargetSpec, config: TargetConfig, folder: Path) -> None:
    """Refuse what `locate_vocabulary` would, by the one file of weights, or else their index, or else the config."""
    if (folder / WEIGHTS).is_file():
        locate_vocabulary(replace(target, files=ModelFiles(str(folder)), weight_digests={WEIGHTS: ""}))
        return
    index = folder / WEIGHT_INDEX
    modules: dict[str, set[str]] = {}
    for name in (object_in(index.read_bytes()).get("weight_map") or ()) if index.is_file() else ():
        module, _, own_name = name.rpartition(".")
        modules.setdefault(module, set()).add(own_name)
    if not modules:
        _require_readable(target, "lm_head", target.tied or not Quantisation(config, folder).has_integer_head())
        return
    outer = _outer(modules)
    _require_head(target, any(HEAD_WORDS.search(_last_part(name)) for name in outer))
    for table, readable in (("embed_tokens", ()), ("lm_head", SCALED)):
        if name := next((name for name in outer if _last_part(name) == table), None):
            _require_readable(target, name, beside_the_weight(modules[name]) in (set(), *readable))


def _outer(modules: Iterable[str]) -> list[str]:
    """Return the modules outside numbered layers and prediction modules, the shortest name first."""
    return sorted((name for name in modules if not re.search(r"(^|\.)(\d+|mtp\w*)\.", name)), key=len)


def _require_head(target: TargetSpec, is_stored: bool) -> None:
    require(
        is_stored or target.tied,
        f"{target.path} has no lm_head.weight, and its config does not tie the head to the embedding. "
        "Save the whole causal LM, or set tie_word_embeddings in its config.json if they are tied.",
    )


def _require_readable(target: TargetSpec, name: str, is_readable: bool) -> None:
    require(
        is_readable,
        f"The {name} of {target.path} is quantised in a way that a drafter cannot share. Use a checkpoint with a "
        "plain embedding, as most have, and a head that is plain, or in FP8, INT8 or ModelOpt's NVFP4.",
    )


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _is_table(module: Module, target: TargetSpec) -> bool:
    return "weight" in module and module["weight"].shape == (target.vocab_size, target.hidden_size)


def has_quantised_head(target: TargetSpec) -> bool:
    head = locate_vocabulary(target).head
    return head is not None and is_quantised(head)


def load_vocabulary(target: TargetSpec, device: torch.device, dtype: torch.dtype) -> Vocabulary:
    with target.loading():
        stored = locate_vocabulary(target)
        embedding = stored.embedding.read().to(device, dtype)
        head = embedding if stored.head is None else read_matrix(stored.head).to(device, dtype)
        head_bias = stored.head_bias.read().to(device, dtype) if stored.head_bias else None
    return Vocabulary.of(target, embedding, head, head_bias)
