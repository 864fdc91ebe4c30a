"""DFly: each layer mixes the taps its own way, and the previous token corrects the hidden state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pipeline.drafters.backbone import Drafter, HeadInputs
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.dfly_parts import STORED_NAMES, HiddenCorrection, mix_taps
from pipeline.errors import require
from pipeline.losses.head import HeadInput
from pipeline.options import option
from pipeline.target.cpu_products import Product
from pipeline.target.vocabulary import Vocabulary

WIDEST_NARROW = 256


@dataclass(frozen=True, kw_only=True)
class DFlyConfig(DrafterConfig):
    kind = "dfly"
    architecture = "Qwen3DFlyModel"
    scales_embedding = True
    stores_proposals = True
    needs_plugin = True
    can_keep_tokens = True
    stored_names: ClassVar = STORED_NAMES

    enable_hidden_correction: bool = option(True, "Add a layer that corrects each proposal by the token before it")
    hidden_correction_intermediate_size: int | None = option(
        None, "The width of the correction layer. Unset: by `train.narrow_correction`, or else the hidden size"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.hidden_correction_intermediate_size
        require(width is None or width > 0, f"drafter.hidden_correction_intermediate_size is {width}. Set it above 0.")

    def served_options(self) -> dict[str, Any]:
        # The DSPARK worker insists on a Markov head. Our SGLang model puts the correction in its place.
        for_worker = {"markov_rank": 1, "markov_head_type": "vanilla", "enable_confidence_head": False}
        return {**super().served_options(), **for_worker, "sample_from_anchor": False}


def with_narrow_correction(config: DrafterConfig) -> DrafterConfig:
    """Give a correction of unset width one that folds into the head, and is no dearer than DSpark's bias."""
    if not isinstance(config, DFlyConfig) or config.hidden_correction_intermediate_size is not None:
        return config
    width = min(WIDEST_NARROW, 2 ** int(math.log2(max(8, config.hidden_size / 8))))
    return replace(config, hidden_correction_intermediate_size=width)


class DFly(Drafter):
    config_type = DFlyConfig

    def __init__(self, config: DFlyConfig) -> None:
        super().__init__(config)
        layers = len(config.layer_types)
        taps = len(config.taps)
        nearest_tap = torch.linspace(0, taps - 1, layers, device=self.fc.weight.device).round()
        self.layer_fusion_weights = nn.Parameter(-2 * (torch.arange(taps) - nearest_tap[:, None]).abs())
        self.hidden_correction = HiddenCorrection(config) if config.enable_hidden_correction else None

    def initialise(self) -> None:
        super().initialise()
        if self.hidden_correction is not None:
            nn.init.zeros_(self.hidden_correction.down_proj.weight)

    @torch.no_grad()
    def inherit(self, other: Drafter) -> None:
        super().inherit(other)
        if not isinstance(other, DFly):
            # Mix the taps evenly and take that mean out of the projection: the contexts start as they were trained.
            taps = len(self.config.taps)
            self.layer_fusion_weights.zero_()
            self.fc.weight -= torch.eye(self.config.hidden_size).repeat(1, taps) / taps

    @torch.no_grad()
    def read_only(self, taps: Sequence[int]) -> None:
        self.fc.weight.zero_()
        self.layer_fusion_weights.copy_(-4 * (torch.tensor(self.config.taps) != torch.tensor(taps)[:, None]))

    def contexts(self, features: Tensor) -> list[Tensor]:
        shared = self.fc(features.flatten(-2))
        mixtures = mix_taps(self.layer_fusion_weights, features)
        return [self.hidden_norm(shared + mixture) for mixture in mixtures.unbind(-2)]

    def head_input(self, hidden: Tensor, previous: Tensor, vocabulary: Vocabulary) -> HeadInput:
        if self.hidden_correction is None:
            return HeadInput(hidden)
        return HeadInput(hidden + self.hidden_correction.change(hidden, self.embed(previous, vocabulary)))

    def served_head_input(self, head: Product) -> HeadInputs:
        correction = self.hidden_correction
        if correction is None or not correction.is_narrow:
            return self.head_input
        folded = head(correction.down_proj.weight.T.contiguous()).T.contiguous()

        def as_bias(hidden: Tensor, previous: Tensor, vocabulary: Vocabulary) -> HeadInput:
            return HeadInput(hidden, correction.latent(hidden, self.embed(previous, vocabulary)), folded)

        return as_bias
