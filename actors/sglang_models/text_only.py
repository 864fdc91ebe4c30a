"""Text models that SGLang taps for EAGLE-3 at the very places that block drafters need."""

from typing import Any

from sglang.srt.models import apertus, glm4_moe, minimax_m2, qwen2, qwen2_moe
from torch import nn


class TappedAsForEagle:
    model: Any
    set_eagle3_layers_to_capture: Any

    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)


class Qwen2ForCausalLM(qwen2.Qwen2ForCausalLM, TappedAsForEagle):
    pass


class Qwen2MoeForCausalLM(qwen2_moe.Qwen2MoeForCausalLM, TappedAsForEagle):
    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens


class Glm4MoeForCausalLM(glm4_moe.Glm4MoeForCausalLM, TappedAsForEagle):
    pass


class MiniMaxM2ForCausalLM(minimax_m2.MiniMaxM2ForCausalLM, TappedAsForEagle):
    def get_input_embeddings(self) -> nn.Module:  # SGLang's own takes token ids
        return self.model.embed_tokens


class ApertusForCausalLM(apertus.ApertusForCausalLM, TappedAsForEagle):
    pass


EntryClass = [Qwen2ForCausalLM, Qwen2MoeForCausalLM, Glm4MoeForCausalLM, MiniMaxM2ForCausalLM, ApertusForCausalLM]
