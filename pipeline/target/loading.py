"""Load a model in Transformers, and find its parts by their structure."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.errors import require


def auto_class(config: Any) -> Any:
    import transformers

    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM  # it will say what it lacks


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def can_dequantise(method: str | None) -> bool:
    """Transformers would load the weights of a method that it does not know as if they were plain, without scales."""
    if method is None:
        return True
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    return any(name.startswith(method) for name in AUTO_QUANTIZATION_CONFIG_MAPPING)


def text_decoder(model: Any) -> Any:
    """Return the module from token ids to final hidden states."""
    decoder = model.get_decoder()
    if decoder is not model and not isinstance(decoder, nn.Linear):
        return decoder
    return next(child for child in model.children() if any(isinstance(part, nn.ModuleList) for part in child.modules()))


def decoder_layers(decoder: nn.Module, depth: int) -> nn.ModuleList:
    lists = [(name, part) for name, part in decoder.named_modules() if isinstance(part, nn.ModuleList)]
    outermost_first = sorted(lists, key=lambda entry: entry[0].count("."))
    found = [part for _, part in outermost_first if len(part) == depth]
    require(found, f"The target has no list of {depth} layers to tap. Use a decoder-only language model.")
    return found[0]


def residual_of(output: Tensor | tuple[Tensor, ...] | list[Tensor]) -> Tensor:
    """Return [B, T, H] from what a layer takes or gives. Of several residual streams, engines tap the mean."""
    states = output if isinstance(output, Tensor) else output[0]
    return states.mean(2) if states.ndim == 4 else states
