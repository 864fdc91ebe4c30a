"""What can be known of a target without loading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.blocks import Ints
from pipeline.errors import UserError, first_line, require
from pipeline.files import digest, read_json
from pipeline.hub import ModelFiles, find_model
from pipeline.target.adapter import is_adapter, merged
from pipeline.target.cache_size import CacheSize, cache_size
from pipeline.target.config import TargetConfig, count_in, read_config
from pipeline.target.contents import describing_files, weight_files
from pipeline.target.families import Family, family_of
from pipeline.target.fingerprint import digests_of
from pipeline.target.splitting import SplitPart, split_parts
from pipeline.target.tokenizer import LoadedTokenizer, load_tokenizer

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
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
LONG_CONTEXT = 32_768


@dataclass(frozen=True)
class TargetSpec:
    files: ModelFiles
    trust_remote_code: bool
    model_type: str
    depth: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # 0 where the config gives none, as for the heads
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
    cache: CacheSize
    split_parts: tuple[SplitPart, ...]
    architecture: str | None = None  # the class that engines load
    has_experts: bool = False
    has_latent_attention: bool = False
    quantisation: str | None = None
    unknown_because: str | None = None  # why Transformers cannot read the config
    part_separator: str = " "  # what the engine that will serve it puts between a message's text parts
    # Of the files as the job found them, by name. Whoever reads them later, on any node, must find the same.
    describing_digests: dict[str, str] = field(default_factory=dict)
    weight_digests: dict[str, str] = field(default_factory=dict)
    adapter: ModelFiles | None = None  # that `files` were merged from

    @property
    def source(self) -> ModelFiles:
        """What the user named, which outlasts the cache."""
        return self.adapter or self.files

    @property
    def path(self) -> str:
        """A folder or a Hub id."""
        return self.files.name

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the hidden states: the config, the weights and the target's own code."""
        code = [found for name, found in self.describing_digests.items() if name.endswith(".py")]
        return digest([self.describing_digests["config.json"], *self.weight_digests.values(), *code])

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    def folder(self) -> Path:
        """Return a local folder with all but the weights."""
        self._check_unchanged(self.describing_digests, describing_files(self.files))
        return self.files.fetch([])

    @contextmanager
    def loading(self) -> Iterator[Path]:
        """Yield a local folder with the weights too. They are checked before they are loaded, and again after."""
        self._check_unchanged(self.weight_digests, weight_files(self.files))
        yield self.folder()
        self.folder()
        self._check_unchanged(self.weight_digests, weight_files(self.files))

    def _check_unchanged(self, expected: dict[str, str], names: list[str]) -> None:
        changed = sorted({name for name, _ in expected.items() ^ digests_of(self.files, names).items()})
        require(
            not changed,
            f"The target in {self.files.fetch([])} is not the one that this job began with: {', '.join(changed[:3])} "
            "changed, or differs between nodes. Put that one back and run the same command again.",
        )

    def by_frequency(self, counts: Ints) -> Ints:
        """Rank all tokens: the stop tokens, and then the most counted. Of equals, lower ids are the commoner."""
        priorities = counts.copy()
        priorities[[token for token in self.stop_ids if token < len(counts)]] = counts.max() + 1
        return np.argsort(-priorities, kind="stable")

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """All callers in a process share it, so do not change it."""
        return self.loaded_tokenizer().tokenizer

    def loaded_tokenizer(self) -> LoadedTokenizer:
        return load_tokenizer(self.folder(), self.trust_remote_code, digest(self.describing_digests))


def inherited_rope(parameters: dict[str, Any] | None, theta: float | None = None) -> dict[str, Any]:
    """Turn any spelling of a RoPE config into the `rope_parameters` of a Qwen3 layer."""
    rope = dict(parameters or {})
    rope = dict(rope.get("full_attention") or rope)
    kind = rope.pop("type", None)
    kind = rope.get("rope_type") or kind or "default"
    base = float(rope.get("rope_theta") or theta or 10_000.0)
    if kind == "default" or kind not in ROPE_TYPES:
        return {"rope_type": "default", "rope_theta": base}
    rope = {name: value for name, value in rope.items() if not name.startswith(("partial_rotary", "mrope_"))}
    return {**rope, "rope_type": kind, "rope_theta": base}


def find_target(path: str, revision: str | None = None) -> ModelFiles:
    files = find_model(path, "target.path", revision)
    require(
        files.commit or revision is None,
        f"target.revision is for a model on the Hub, and {path} is a folder. Set target.revision=null.",
    )
    return files


def read_target(
    path: str, trust_remote_code: bool = False, revision: str | None = None, with_weights: bool = True
) -> TargetSpec:
    """Without its weights, a target serves to tokenise and no more."""
    files = find_target(path, revision)
    try:
        return _read(files, trust_remote_code, with_weights)
    except UserError as error:
        if files.hub_error is None:
            raise
        raise UserError(
            f"target.path: the Hub could not be asked about {path} ({files.hub_error}), and the cached files will "
            f"not do: {str(error).partition('. ')[0].rstrip('.')}. Check the network and HF_TOKEN, and run again."
        ) from error


def _read(files: ModelFiles, trust_remote_code: bool, with_weights: bool) -> TargetSpec:
    if is_adapter(files):
        whole = ModelFiles(str(merged(files, trust_remote_code, with_weights)))
        return replace(_read(whole, trust_remote_code, with_weights), adapter=files)
    digests = digests_of(files, describing_files(files))
    folder = files.fetch([])
    config = read_config(folder, trust_remote_code)
    target = replace(describe(config, files.name, trust_remote_code), files=files, describing_digests=digests)
    target = replace(target, stop_ids=_stop_ids(folder, config, target.tokenizer()))
    return replace(target, weight_digests=digests_of(files, weight_files(files))) if with_weights else target


def describe(config: TargetConfig, path: str, trust_remote_code: bool = False) -> TargetSpec:
    """Return all that the config alone says, which is everything but the stop tokens."""
    values = config.text
    model_type = str(values.get("model_type"))
    family = family_of(model_type)
    for name in (family.depth_key, "hidden_size", "vocab_size"):
        _require_count(config, name, path)
    if values.get("num_attention_heads") is not None:  # a state-space model has none
        _require_count(config, "num_attention_heads", path)
    hidden = values["hidden_size"]
    heads = count_in(values, "num_attention_heads")
    positions = count_in(values, "max_position_embeddings") or 4096
    # A target without RoPE leaves the drafter's base open, and the usual one is too low for a long context.
    theta = values.get("rope_theta") or (1e6 if positions > LONG_CONTEXT else None)
    try:
        cache = cache_size(values, values[family.depth_key])
        has_experts = any(count_in(values, name) > 1 for name in EXPERT_COUNTS)
        return TargetSpec(
            files=ModelFiles(path),
            trust_remote_code=trust_remote_code,
            model_type=model_type,
            depth=values[family.depth_key],
            vocab_size=values["vocab_size"],
            hidden_size=hidden,
            intermediate_size=count_in(values, "intermediate_size"),
            num_attention_heads=heads,
            num_key_value_heads=count_in(values, "num_key_value_heads") or heads,
            head_dim=count_in(values, "head_dim") or (hidden // heads if heads else 0),
            rms_norm_eps=values.get("rms_norm_eps") or 1e-6,
            max_position_embeddings=positions,
            rope_parameters=inherited_rope(
                values.get("rope_parameters") or values.get("rope_scaling"),
                max(theta) if isinstance(theta, list) else theta,
            ),
            tied=config.tied,
            embedding_scale=hidden**0.5 if family.scales_embedding else 1.0,
            logit_scale=family.logit_scale(values),
            logit_cap=values.get("final_logit_softcapping") or values.get("logits_soft_cap"),
            stop_ids=(),
            cache=cache,
            split_parts=split_parts(config, cache, has_experts),
            architecture=next(iter(config.outer.get("architectures") or []), None),
            has_experts=has_experts,
            has_latent_attention=bool(values.get("kv_lora_rank")),
            quantisation=config.quantisation,
            unknown_because=config.unknown_because,
        )
    except (TypeError, ValueError, LookupError) as error:
        raise UserError(f"target.path: the config of {path} is damaged ({first_line(error)}). Mend it.") from error


def _require_count(config: TargetConfig, name: str, path: str) -> None:
    value = config.text.get(name)
    cure = "Mend it, or give a causal language model as target.path."
    if config.unknown_because:
        cure = (
            f"Transformers cannot read it either ({config.unknown_because}). "
            "If the model ships its own code and you trust it, set target.trust_remote_code=true."
        )
    require(type(value) is int and value > 0, f"The config of {path} has {name}={value}. {cure}")


def _stop_ids(folder: Path, config: TargetConfig, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """Return the union that serving engines stop at."""
    file = folder / "generation_config.json"
    cure = "Mend it, or copy it again: it says where answers end."
    generation = read_json(file, cure) if file.exists() else {}
    found: set[int] = set()
    for values in (config.text, config.outer, generation, {"eos_token_id": tokenizer.eos_token_id}):
        given = values.get("eos_token_id")
        ids = given if isinstance(given, list) else [given]
        require(all(isinstance(token, int | None) for token in ids), f"{file} has eos_token_id={given}. {cure}")
        found.update(token for token in ids if token is not None)
    return tuple(sorted(found))
