"""What can be known of a target without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import UserError, first_line, require
from pipeline.files import read_json
from pipeline.hub import local_folder, portable_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The kinds of RoPE that a drafter can have, each with the numbers it needs. Other kinds change with the sequence's
# length or rotate part of a head, and engines compute them differently; from those, only the base is inherited.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}


@dataclass(frozen=True)
class TargetSpec:
    path: str  # a folder or a Hub id
    trust_remote_code: bool
    model_type: str
    depth: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_parameters: dict[str, Any]
    tied: bool
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    stop_ids: tuple[int, ...]

    def folder(self) -> Path:
        return local_folder(self.path, "target.path", with_code=self.trust_remote_code)

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return _load_tokenizer(self.folder(), self.trust_remote_code)


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    cure = "Save the tokenizer into the model's folder with tokenizer.save_pretrained()."
    names = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
    require(any((folder / name).exists() for name in names), f"The target in {folder} has no tokenizer. {cure}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(f"The tokenizer in {folder} cannot be read ({first_line(error)}). {cure}") from error


def inherited_rope(parameters: dict[str, Any] | None, theta: float | None = None) -> dict[str, Any]:
    """Turn any spelling of a RoPE config into the `rope_parameters` of a Qwen3 layer."""
    rope = dict(parameters or {})
    rope = dict(rope.get("full_attention") or rope)
    kind = rope.pop("type", None)
    kind = rope.get("rope_type") or kind or "default"
    base = float(rope.get("rope_theta") or theta or 10_000.0)
    if kind == "default" or kind not in ROPE_TYPES:
        return {"rope_type": "default", "rope_theta": base}
    rope.pop("partial_rotary_factor", None)
    return {**rope, "rope_type": kind, "rope_theta": base}


def read_target(path: str, trust_remote_code: bool = False) -> TargetSpec:
    from transformers import AutoConfig

    folder = local_folder(path, "target.path", with_code=trust_remote_code)
    read_json(folder / "config.json", "Copy or download the target again.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code).get_text_config()
    except Exception as error:  # config validation has exception types of its own
        raise UserError(
            f"target.path: the config of {path} cannot be read ({first_line(error)}). "
            "If the model ships its own code and you trust it, set target.trust_remote_code=true."
        ) from error
    values = config.to_dict()
    for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        require(
            isinstance(values.get(name), int) and values[name] > 0,
            f"The target's config has {name}={values.get(name)}. Mend it, or use a Llama-style decoder as target.path.",
        )
    require(
        not values.get("quantization_config"),
        "The target is quantised, so its head cannot be shared. Set target.path to the unquantised model.",
    )
    require(any(folder.glob("*.safetensors")), f"{path} has no safetensors weights. Save it with save_pretrained().")
    hidden = values["hidden_size"]
    heads = values["num_attention_heads"]
    scales_embedding = config.model_type.startswith("gemma")
    return TargetSpec(
        path=portable_name(path, folder),
        trust_remote_code=trust_remote_code,
        model_type=config.model_type,
        depth=values["num_hidden_layers"],
        vocab_size=values["vocab_size"],
        hidden_size=hidden,
        intermediate_size=values.get("intermediate_size") or 3 * hidden,
        num_attention_heads=heads,
        num_key_value_heads=values.get("num_key_value_heads") or heads,
        head_dim=values.get("head_dim") or hidden // heads,
        rms_norm_eps=values.get("rms_norm_eps") or 1e-6,
        max_position_embeddings=values.get("max_position_embeddings") or 4096,
        rope_parameters=inherited_rope(values.get("rope_parameters"), values.get("rope_theta")),
        tied=bool(values.get("tie_word_embeddings")),
        embedding_scale=hidden**0.5 if scales_embedding else 1.0,
        logit_scale=(values.get("logit_scale") or 1.0) / (values.get("logits_scaling") or 1.0),
        logit_cap=values.get("final_logit_softcapping"),
        stop_ids=_stop_ids(folder, values, _load_tokenizer(folder, trust_remote_code)),
    )


def _stop_ids(folder: Path, config: dict[str, Any], tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """Return the union that serving engines stop at."""
    file = folder / "generation_config.json"
    cure = "Mend it, or copy it again: it says where answers end."
    generation = read_json(file, cure) if file.exists() else {}
    found: set[int] = set()
    for given in (config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer.eos_token_id):
        ids = given if isinstance(given, list) else [given]
        require(all(isinstance(token, int | None) for token in ids), f"{file} has eos_token_id={given}. {cure}")
        found.update(token for token in ids if token is not None)
    return tuple(sorted(found))
