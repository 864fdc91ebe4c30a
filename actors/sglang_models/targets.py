"""Targets that SGLang can tap for EAGLE-3 but not for block drafters."""

from typing import Any

from sglang.srt.models import gemma3_causal, qwen2
from torch import Tensor, nn


def _add_residual(layer: nn.Module, inputs: object, output: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
    return output[0] + output[1], None


def _copy_input(layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, {**named, "hidden_states": named["hidden_states"].clone()}


class Qwen2ForCausalLM(qwen2.Qwen2ForCausalLM):
    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)


class Gemma3ForCausalLM(gemma3_causal.Gemma3ForCausalLM):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        if config.tie_word_embeddings:  # the head is then a plain embedding, without what the DSPARK worker reads
            self.lm_head.quant_method = None
            self.lm_head.org_vocab_size = config.vocab_size

    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        self.set_eagle3_layers_to_capture(layer_ids)
        for layer_id in layer_ids:
            # A layer hands on its last branch and its residual apart, and this model taps the branch alone.
            self.model.layers[layer_id].register_forward_hook(_add_residual)
            # It keeps the tapped tensor itself, which the next layer's fused norms would write over.
            self.model.layers[layer_id + 1].register_forward_pre_hook(_copy_input, with_kwargs=True)

    def get_dflash_noise_embedding_scale(self) -> float:
        """Undo the embedding's scale for the DFLASH worker, as SGLang does for Gemma 4."""
        return self.config.hidden_size**-0.5


EntryClass = [Qwen2ForCausalLM, Gemma3ForCausalLM]
