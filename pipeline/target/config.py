"""Read a target's config.json: through Transformers where that knows the model, or else by its plain fields."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import first_line
from pipeline.files import read_json
from pipeline.target.loading import empty_model

Values = dict[str, Any]

TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# A config class may keep these under other names, or work them out.
DERIVED = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings", "vocab_size")
LAYER_LISTS = ("layers_block_type", "hybrid_override_pattern", "layer_types")
QUANTISATION_FILE = "hf_quant_config.json"
CURE = "Copy or download the target again."


@dataclass(frozen=True)
class TargetConfig:
    stored: dict[str, Any]  # the file as it is
    outer: dict[str, Any]  # the same, with its class's defaults
    text: dict[str, Any]  # the text model's part, which is the whole unless the model is multimodal
    quantisation: str | None  # the method's name
    unknown_because: str | None  # why Transformers cannot read it

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding. Where a wrapper and its text model disagree, the model's class decides."""
        text = bool(self.text.get("tie_word_embeddings"))
        outer = bool(self.outer.get("tie_word_embeddings", text))
        model = None if text == outer else empty_model(self.stored)
        if model is None:
            return text or outer
        return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def read_config(folder: Path, trust_remote_code: bool) -> TargetConfig:
    from transformers import AutoConfig

    stored = read_json(folder / "config.json", CURE)
    stored_text = next((stored[name] for name in TEXT_SECTIONS if isinstance(stored.get(name), dict)), stored)
    quantisation = _quantisation(folder, stored, stored_text)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        text_config = config.get_text_config(decoder=True)
        outer = config.to_dict()
        text = text_config.to_dict()
    except Exception as error:  # config validation has exception types of its own
        depths = [len(stored_text[name]) for name in LAYER_LISTS if isinstance(stored_text.get(name), list | str)]
        text = {"model_type": stored.get("model_type"), "num_hidden_layers": next(iter(depths), None), **stored_text}
        return TargetConfig(stored, stored, text, quantisation, unknown_because=first_line(error))
    if text_config is config and stored_text is not stored:  # a wrapper that does not say where its text model is
        text = {"model_type": config.model_type, **stored_text}
    for name in DERIVED:
        if text.get(name) is None:
            with suppress(AttributeError):
                text[name] = getattr(text_config, name)
    return TargetConfig(stored, outer, text, quantisation, unknown_because=None)


def _quantisation(folder: Path, outer: dict[str, Any], text: dict[str, Any]) -> str | None:
    section = outer.get("quantization_config") or text.get("quantization_config")
    if isinstance(section, dict):
        return str(section.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in section else "modelopt"))
    return "modelopt" if (folder / QUANTISATION_FILE).exists() else None


def count_in(values: Values, *names: str) -> int:
    """Return the first of these sizes that the config has, the largest if each layer has its own, and 0 for none."""
    for value in map(values.get, names):
        sizes = [size for size in (value if isinstance(value, list) else [value]) if type(size) is int and size > 0]
        if sizes:
            return max(sizes)
    return 0


def section_in(values: Values, name: str) -> Values:
    return values[name] if isinstance(values.get(name), dict) else {}
