"""Gemma 3, whose taps for EAGLE-3 are not its layers' outputs."""

from typing import Any

from sglang.srt.models import gemma3_causal
from torch import Tensor, nn


def _add_residual(layer: nn.Module, inputs: object, output: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
    return output[0] + output[1], None


def _copy_input(layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, {**named, "hidden_states": named["hidden_states"].clone()}


def tap_gemma3(text_model: Any, layer_ids: list[int]) -> None:
    text_model.set_eagle3_layers_to_capture(layer_ids)
    for layer_id in layer_ids:
        # A layer hands on its last branch and its residual apart, and this model taps the branch alone.
        text_model.model.layers[layer_id].register_forward_hook(_add_residual)
        # It keeps the tapped tensor itself, which the next layer's fused norms would write over.
        text_model.model.layers[layer_id + 1].register_forward_pre_hook(_copy_input, with_kwargs=True)


def complete_head(text_model: Any) -> None:
    """A tied head is a plain embedding here, without what the DSPARK worker reads."""
    if text_model.config.tie_word_embeddings:
        text_model.lm_head.quant_method = None
        text_model.lm_head.org_vocab_size = text_model.config.vocab_size


class Gemma3ForCausalLM(gemma3_causal.Gemma3ForCausalLM):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        complete_head(self)

    def set_dflash_layers_to_capture(self, layer_ids: list[int]) -> None:
        tap_gemma3(self, layer_ids)

    def get_dflash_noise_embedding_scale(self) -> float:
        """Undo the embedding's scale for the DFLASH worker, as SGLang does for Gemma 4."""
        return self.config.hidden_size**-0.5


EntryClass = Gemma3ForCausalLM
