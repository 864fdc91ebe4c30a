"""Targets that SGLang can tap for EAGLE-3 but not for block drafters. The taps are the same; only a name is missing."""

from sglang.srt.models import gemma3_causal, qwen2


class Qwen2ForCausalLM(qwen2.Qwen2ForCausalLM):
    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)


class Gemma3ForCausalLM(gemma3_causal.Gemma3ForCausalLM):
    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)

    def get_dflash_noise_embedding_scale(self) -> float:
        """As for Gemma 4, the DFLASH worker takes the embedding without its scale."""
        return self.config.hidden_size**-0.5


EntryClass = [Qwen2ForCausalLM, Gemma3ForCausalLM]
