"""What the files of a target and of a drafter share: their layers' keys and tensors, and how they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, first_line, require
from pipeline.files import replacing
from pipeline.target.spec import TargetSpec

Keys = dict[str, Any]  # a number is stored in 32 bits, and without a sign unless it is in a list
LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{one}_proj": f"attn_{one}" for one in "qkv"},
    **{f"self_attn.{one}_norm": f"attn_{one}_norm" for one in "qk"},
    **{f"mlp.{one}_proj": f"ffn_{one}" for one in ("gate", "up", "down")},
}
YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


@dataclass(frozen=True)
class Source:
    """A tensor that is read only when its turn comes, so that a whole model is never in memory."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    is_integer: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        return cls(tuple(tensor.shape), lambda: tensor, not tensor.is_floating_point())


def layer_keys(model: TargetSpec | DrafterConfig, depth: int) -> Keys:
    """The architecture's name has yet to go before these."""
    rope = model.rope_parameters
    scaling: Keys = {}
    if rope["rope_type"] in ("linear", "yarn"):
        scaling = {"type": rope["rope_type"], "factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
        scaling |= {key: float(rope[name]) for name, key in YARN_KEYS.items() if rope.get(name) is not None}
        if rope.get("truncate") is not None:
            scaling["yarn_truncate"] = rope["truncate"]
    return {
        "block_count": depth,
        "context_length": model.max_position_embeddings,
        "embedding_length": model.hidden_size,
        "feed_forward_length": model.intermediate_size,
        "attention.head_count": model.num_attention_heads,
        "attention.head_count_kv": model.num_key_value_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "attention.layer_norm_rms_epsilon": float(model.rms_norm_eps),
        "rope.freq_base": float(rope["rope_theta"]),
        **{f"rope.scaling.{name}": value for name, value in scaling.items()},
    }


def write_gguf(
    file: Path, architecture: str, keys: Keys, tokenizer: Keys, tensors: dict[str, Source], dtype: torch.dtype
) -> None:
    """`dtype` is that of the matrices: fp16 or fp32."""
    import gguf

    types = {name: _stored_type(name, source, dtype) for name, source in tensors.items()}
    try:
        with replacing(file) as partial:
            writer = gguf.GGUFWriter(partial, architecture)
            writer.add_type("model")
            writer.add_file_type(gguf.LlamaFileType["MOSTLY_F16" if dtype == torch.float16 else "ALL_F32"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            for name, value in ({f"{architecture}.{name}": value for name, value in keys.items()} | tokenizer).items():
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(name, value, kind)
            for name, source in tensors.items():
                size = torch.Size(source.shape).numel() * types[name].itemsize
                writer.add_tensor_info(name, source.shape, torch.empty(0, dtype=types[name]).numpy().dtype, size)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, source in tensors.items():
                tensor = source.read().detach().to("cpu", types[name]).contiguous()
                require(
                    all(extreme.isfinite() for extreme in tensor.aminmax()),
                    f"{file.name} cannot be written: {name} has numbers that F16 cannot hold. Use llama.cpp's "
                    "converter with --outtype bf16.",
                )
                writer.write_tensor_data(tensor.numpy())
            writer.close()
    except OSError as error:
        raise UserError(
            f"{file} could not be written ({first_line(error)}). Free some disk space, and run the same command again."
        ) from error


def _stored_type(name: str, source: Source, dtype: torch.dtype) -> torch.dtype:
    if source.is_integer:
        return torch.int64
    return dtype if len(source.shape) > 1 and name.endswith(".weight") else torch.float32
