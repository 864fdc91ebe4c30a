"""Wrappers that do not hand on the switch or the head of the text model inside them."""

from typing import Any

from sglang.srt.models import gemma3_mm, mistral, mllama4, qwen2_5_vl
from torch import nn

from actors.sglang_models.gemma3 import complete_head, tap_gemma3


class Gemma3ForConditionalGeneration(gemma3_mm.Gemma3ForConditionalGeneration):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        complete_head(self.language_model)

    @property
    def lm_head(self) -> nn.Module:
        return self.language_model.lm_head

    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        tap_gemma3(self.language_model, layer_ids)

    def get_dflash_noise_embedding_scale(self) -> float:
        return self.config.text_config.hidden_size**-0.5


class HandsOnItsTextModel:
    language_model: Any

    @property
    def lm_head(self) -> nn.Module:
        return self.language_model.lm_head

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.language_model.set_dflash_layers_to_capture(layer_ids)


class Mistral3ForConditionalGeneration(HandsOnItsTextModel, mistral.Mistral3ForConditionalGeneration):
    pass


class Llama4ForConditionalGeneration(HandsOnItsTextModel, mllama4.Llama4ForConditionalGeneration):
    pass


class Qwen2_5_VLForConditionalGeneration(qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)


EntryClass = [
    Gemma3ForConditionalGeneration,
    Mistral3ForConditionalGeneration,
    Llama4ForConditionalGeneration,
    Qwen2_5_VLForConditionalGeneration,
]
