"""A DFlash, DSpark or DFlash2 drafter as GGUF. llama.cpp tells them apart by their tensors."""

from pathlib import Path

import torch

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import SLIDING, DrafterConfig
from pipeline.drafters.registry import build_drafter
from pipeline.errors import require
from pipeline.serving.gguf.target import GgufTarget
from pipeline.serving.gguf.writing import LAYER_MODULES, Keys, Source, layer_keys, write_gguf
from pipeline.target.config import read_config

MODULES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
}
CODEBOOKS = {f"candidate_selector.{one}_codebook": f"selector_{one}.weight" for one in ("predecessor", "successor")}
CONVOLUTIONS = {
    f"{ours}_conv.{part}": f"{theirs}_conv_{name}"
    for ours, theirs in (("attention", "attn"), ("mlp", "ffn"))
    for part, name in (("base_kernel", "base"), ("kernel_projection.weight", "proj.weight"))
}
OWN_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k", "sample_from_anchor")


def check_writable(config: DrafterConfig) -> None:
    with torch.device("meta"):
        _names(build_drafter(config))


def write_gguf_drafter(file: Path, drafter: Drafter, target: GgufTarget, dtype: torch.dtype = torch.float16) -> None:
    weights = drafter.state_dict()
    tensors = {theirs: Source.of(weights[ours]) for ours, theirs in _names(drafter).items()}
    if drafter.kept_tokens is not None and drafter.kept_head is not None:
        tensors |= {"output.weight": Source.of(drafter.kept_head), "d2t": Source.of(drafter.kept_tokens)}
    tokenizer = target.tokenizer | {"tokenizer.ggml.mask_token_id": drafter.config.mask_token_id}
    write_gguf(file, "dflash", _keys(drafter.config, target), tokenizer, tensors, dtype)


def _names(drafter: Drafter) -> dict[str, str]:
    """Return llama.cpp's name for each weight."""
    config = drafter.config
    modules, known = dict(MODULES), dict(CODEBOOKS)
    for layer in range(len(config.layer_types)):
        modules |= {f"layers.{layer}.{ours}": f"blk.{layer}.{theirs}" for ours, theirs in LAYER_MODULES.items()}
        known |= {f"layers.{layer}.{ours}": f"blk.{layer}.{theirs}" for ours, theirs in CONVOLUTIONS.items()}
    known |= {f"{ours}.{part}": f"{theirs}.{part}" for ours, theirs in modules.items() for part in ("weight", "bias")}
    for name in drafter.state_dict():
        require(name in known, f"llama.cpp has no place for a {config.kind} drafter's {name}. Use drafter=dspark.")
    return {name: known[name] for name in drafter.state_dict()}


def _keys(config: DrafterConfig, target: GgufTarget) -> Keys:
    served = config.to_json()
    keys = layer_keys(config, len(config.layer_types)) | {
        "block_size": served["block_size"],
        "target_layers": [tap + 1 for tap in config.taps],  # the layers whose inputs they are
        "attention.causal": config.causality,
        **{name: served[name] for name in OWN_KEYS if name in served},
    }
    if "sample_from_anchor" in served:
        keys["has_confidence_head"] = config.predicts_confidence
    if config.sliding_window:
        keys["attention.sliding_window"] = config.sliding_window
        keys["attention.sliding_window_pattern"] = [layer == SLIDING for layer in config.layer_types]
    spec = target.spec
    if config.scales_embedding and spec.embedding_scale != 1:
        keys["embedding_scale"] = spec.embedding_scale
    stored = read_config(spec.folder(), spec.trust_remote_code).text
    if "mrope_section" in (stored.get("rope_parameters") or stored.get("rope_scaling") or {}):
        keys["rope.dimension_sections"] = [config.head_dim // 2, 0, 0, 0]  # its positions have four parts
    return keys
