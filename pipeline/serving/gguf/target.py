"""The target as GGUF: the user's own file, or one that we write for a plain Llama or Qwen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UserError, first_line, require
from pipeline.serving.gguf import ARCHITECTURES
from pipeline.serving.gguf.tokenizer import CURE, tokenizer_keys
from pipeline.serving.gguf.writing import LAYER_MODULES, Keys, Source, layer_keys, write_gguf
from pipeline.target.config import read_config
from pipeline.target.spec import ROPE_TYPES, TargetSpec
from pipeline.target.vocabulary import load_vocabulary
from pipeline.target.weights import Stored, is_quantised, stored_modules

MODULES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
COMPARED_ROWS = 256  # of the embedding
LEAST_LIKENESS = 0.8  # their cosine, which leaves room for the coarsest quantisation


@dataclass(frozen=True)
class GgufTarget:
    spec: TargetSpec
    tokenizer: Keys = field(repr=False)
    given: Path | None = None  # the user's file
    precision: str = "F16"

    @property
    def bytes_to_write(self) -> int:
        return 0 if self.given else 2 * sum(math.prod(source.shape) for source in _tensors(self.spec).values())

    def place(self, own: Path) -> Path:
        """Return the user's file, or else write ours to `own`."""
        if self.given is None:
            write_target(own, self.spec, self.tokenizer)
        return self.given or own


def open_gguf_target(target: TargetSpec, given: str | None) -> GgufTarget:
    """Refuse a target that we cannot write, and a file of another model."""
    if given is None:
        _tensors(target)
        return GgufTarget(target, tokenizer_keys(target))
    file = Path(given).expanduser().absolute()
    require(file.is_file(), f"target.gguf: there is no file {file}. {CURE}")
    try:
        keys, precision, rows = _read(file, file.stat().st_mtime_ns)
        stem = keys["general.architecture"]
        depth = keys[f"{stem}.block_count"] - keys.get(f"{stem}.nextn_predict_layers", 0)
        sizes = {
            "layers": (depth, target.depth),
            "channels": (keys[f"{stem}.embedding_length"], target.hidden_size),
            "tokens": (len(keys["tokenizer.ggml.tokens"]), target.vocab_size),
        }
    except (ValueError, LookupError, NotImplementedError) as error:
        raise UserError(f"target.gguf: {file} cannot be read as a model ({first_line(error)}). {CURE}") from error
    other = f"target.gguf: {file} is not of {target.source.name}"
    for what, (theirs, ours) in sizes.items():
        require(theirs == ours, f"{other}: it has {theirs:,} {what}, and the target {ours:,}. {CURE}")
    embedding = load_vocabulary(target, torch.device("cpu"), torch.bfloat16).embedding
    likeness = torch.cosine_similarity(embedding[_compared(len(embedding))].float().flatten(), rows.flatten(), dim=0)
    require(likeness > LEAST_LIKENESS, f"{other}: their embeddings differ. {CURE}")
    tokenizer = {name: value for name, value in keys.items() if name.startswith("tokenizer.")}
    return GgufTarget(target, tokenizer, file, precision)


def write_target(file: Path, target: TargetSpec, tokenizer: Keys, dtype: torch.dtype = torch.float16) -> None:
    architecture = ARCHITECTURES[str(target.architecture)]
    keys = layer_keys(target, target.depth)
    if architecture == "llama":
        keys |= {"vocab_size": target.vocab_size, "rope.dimension_count": target.head_dim}
    with target.loading():
        write_gguf(file, architecture, keys, tokenizer, _tensors(target), dtype)


@cache
def _read(file: Path, changed: int) -> tuple[Keys, str, Tensor]:
    """Return its keys, its precision and some rows of its embedding. That takes seconds, so it is done once."""
    import gguf

    reader = gguf.GGUFReader(file)
    keys = {name: one.contents() for name, one in reader.fields.items()}
    embedding = {one.name: one for one in reader.tensors}["token_embd.weight"]
    rows = gguf.dequantize(embedding.data[_compared(len(embedding.data))], embedding.tensor_type)
    precision = gguf.LlamaFileType(keys["general.file_type"]).name.partition("_")[2]
    return keys, precision, torch.from_numpy(np.array(rows))


def _compared(rows: int) -> slice:
    return slice(0, rows, math.ceil(rows / COMPARED_ROWS))


def _tensors(target: TargetSpec) -> dict[str, Source]:
    def require_that(holds: object, otherwise: str) -> None:
        require(holds, f"blockdraft cannot write {target.source.name} as GGUF: {otherwise}. {CURE}")

    architecture = ARCHITECTURES.get(str(target.architecture))
    require_that(architecture, f"it is a {target.architecture}, and not one of {', '.join(ARCHITECTURES)}")
    config = read_config(target.folder(), target.trust_remote_code).text
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    is_whole = (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) == 1
    is_known = kind in ROPE_TYPES and (kind != "llama3" or architecture == "llama") and "mscale" not in rope
    require_that(is_known and is_whole, f"its RoPE is {rope}")
    require_that(config.get("hidden_act", "silu") == "silu", f"its activation is {config.get('hidden_act')}")
    require_that(not config.get("use_sliding_window"), "its layers slide")

    names = MODULES | {
        f"model.layers.{layer}.{ours}": f"blk.{layer}.{theirs}"
        for layer in range(target.depth)
        for ours, theirs in LAYER_MODULES.items()
    }
    tensors = {"rope_freqs.weight": Source.of(_slowing(target))} if kind == "llama3" else {}
    for name, module in stored_modules(target).items():
        if name.endswith("rotary_emb") or (name == "lm_head" and target.tied):
            continue
        require_that(name in names, f"llama.cpp has no place for its {name}")
        require_that(not is_quantised(module), "it is quantised")
        for part, stored in module.items():
            read: Callable[[], Tensor] = stored.read
            if architecture == "llama" and name.endswith(("q_proj", "k_proj")):
                read = partial(_in_pairs, stored, target.head_dim)
            tensors[f"{names[name]}.{part}"] = Source(stored.shape, read)
    return tensors


def _in_pairs(stored: Stored, head_dim: int) -> Tensor:
    """Transformers rotates a head's first half with its second. llama.cpp's Llama rotates neighbours."""
    order = torch.arange(stored.shape[0]).view(-1, 2, head_dim // 2).mT.flatten()
    return stored.read()[order]


def _slowing(target: TargetSpec) -> Tensor:
    """Return what Llama 3 divides each frequency by."""
    rope = target.rope_parameters
    frequencies = rope["rope_theta"] ** -(torch.arange(0, target.head_dim, 2) / target.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])
