"""DSpark: a low-rank bias from the previous token, and a head that predicts acceptance."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.drafters.backbone import Drafter, Slots
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.losses.head import HeadInput
from pipeline.options import option
from pipeline.target.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DrafterConfig):
    kind = "dspark"
    architecture = "Qwen3DSparkModel"
    scales_embedding = True
    stores_proposals = True
    can_keep_tokens = True

    markov_rank: int = option(256, "The rank of the bias that the previous token adds to a proposal's logits")
    sample_from_anchor: bool = option(
        True, "Whether the first proposal comes from the position of the last verified token"
    )
    enable_confidence_head: bool = option(True, "Train a head that predicts whether a proposal will be accepted")
    confidence_head_with_markov: bool = option(True, "Whether the confidence head also reads the previous token")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.markov_rank > 0, f"drafter.markov_rank is {self.markov_rank}. Set it above 0, or use dflash.")

    @property
    def anchor_predicts(self) -> bool:
        return self.sample_from_anchor

    @property
    def predicts_confidence(self) -> bool:
        return self.enable_confidence_head

    def served_options(self) -> dict[str, Any]:
        return {**super().served_options(), "markov_head_type": "vanilla"}


class MarkovHead(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        inputs = config.hidden_size
        if config.confidence_head_with_markov:
            inputs += config.markov_rank
        self.proj = nn.Linear(inputs, 1)


class DSpark(Drafter):
    config_type = DSparkConfig
    config: DSparkConfig
    own_terms = ("confidence",)

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config)
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    def initialise(self) -> None:
        super().initialise()
        nn.init.zeros_(self.markov_head.markov_w2.weight)

    def keep_tokens(self, ids: Tensor, vocabulary: Vocabulary) -> None:
        super().keep_tokens(ids, vocabulary)
        bias = self.markov_head.markov_w2
        bias.weight = nn.Parameter(bias.weight.detach()[ids])

    def head_input(self, hidden: Tensor, previous: Tensor, vocabulary: Vocabulary) -> HeadInput:
        return HeadInput(hidden, self.markov_head.markov_w1(previous), self.markov_head.markov_w2.weight)

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        if self.confidence_head is None:
            return None
        if self.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous)], -1)
        return self.confidence_head.proj(hidden)[..., 0].float()

    def own_losses(self, slots: Slots) -> dict[str, Tensor]:
        logit = self.confidence(slots.hidden, slots.previous)
        if logit is None:
            return {}
        return {"confidence": F.binary_cross_entropy_with_logits(logit, slots.head.overlap, reduction="none")}
