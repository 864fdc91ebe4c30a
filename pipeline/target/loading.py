"""Load a model in Transformers, and find its parts by their structure."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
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


def empty_model(stored: dict[str, Any]) -> Any:
    """Build all of a config.json's model on the meta device, or return None if Transformers has no code for it."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    # Engines go by the architecture, so a model may have a type of its own and be a known one.
    by_class = [
        kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if [name] == stored.get("architectures")
    ]
    try:
        kind = next(kind for kind in (stored.get("model_type"), *by_class) if kind in transformers.CONFIG_MAPPING)
        config = transformers.CONFIG_MAPPING[kind].from_dict({**deepcopy(stored), "model_type": kind})
        has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        builder = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return builder.from_config(config, trust_remote_code=False, attn_implementation="eager")
    except Exception:  # configs and models raise whatever they like
        return None


def can_dequantise(method: str | None) -> bool:
    """Tell whether Transformers knows the method. If not, it would load the weights as plain, without scales."""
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
