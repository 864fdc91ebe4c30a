"""Read and write drafters as the folders that serving engines load."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError, first_line, require
from pipeline.files import file_digest, object_in, read_json, replacing, write_json
from pipeline.hub import ModelFiles, find_model
from pipeline.serving.dialects import FORMAT_KEY, FORMAT_VERSION, parse_config
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary

ALIASES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}  # AngelSpec's, for any drafter
# speculators stores these beside the drafter. They are the target's, or map a vocabulary onto itself.
NOT_OURS = ("verifier_lm_head.weight", "verifier_norm.weight", "d2t", "t2d")
TARGET_KEY = "blockdraft_target"
COMMIT_KEY = "blockdraft_target_revision"
# What reading raises when a config holds the wrong kind of value somewhere, or the weights are cut short.
DAMAGE = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
    *(EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError),
)


def _renamed(weights: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        module, dot, rest = name.removeprefix("model.").partition(".")
        renamed[modules.get(module, module) + dot + rest] = tensor
    return renamed


def drafter_with(config: DrafterConfig, weights: dict[str, Tensor]) -> Drafter:
    return _filled(build_drafter(config), weights)


def _filled(drafter: Drafter, weights: dict[str, Tensor]) -> Drafter:
    """Check the weights and load them. Engines ignore unknown weights, and do not report missing ones."""
    config = drafter.config
    shapes = {name: tensor.shape for name, tensor in drafter.state_dict().items()}
    extra = sorted(weights.keys() - shapes)
    missing = sorted(shapes.keys() - weights)
    require(not extra, f"It has weights that {config.kind} has no place for: {', '.join(extra[:4])}. Check its config.")
    require(not missing, f"It lacks weights that {config.kind} needs: {', '.join(missing[:4])}. Check its config.")
    for name, shape in shapes.items():
        found = weights[name].shape
        require(found == shape, f"Its {name} has shape {list(found)}, but its config.json implies {list(shape)}.")
        require(weights[name].isfinite().all(), f"Its {name} holds NaN or infinity. Use an earlier checkpoint.")
    drafter.load_state_dict(weights)
    return drafter


def write_drafter(folder: Path, drafter: Drafter, dtype: torch.dtype, pair: Pair | None = None) -> None:
    config = drafter.config
    weights = _renamed(drafter.state_dict(), config.stored_names)
    stored = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in weights.items()}
    values = {**config.to_json(), "dtype": str(dtype).removeprefix("torch."), FORMAT_KEY: FORMAT_VERSION}
    if drafter.kept_tokens is not None and drafter.kept_head is not None:
        values["draft_vocab_size"] = len(drafter.kept_tokens)
        stored["lm_head.weight"] = drafter.kept_head.to("cpu", dtype)
        stored["d2t"] = drafter.kept_tokens.cpu() - torch.arange(len(drafter.kept_tokens))  # as offsets
    if pair is not None:
        values[TARGET_KEY] = pair.target_path
        if pair.target_commit:
            values[COMMIT_KEY] = pair.target_commit
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "model.safetensors") as file:
            save_file(stored, file, metadata={"format": "pt"})
        write_json(folder / "config.json", values)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The drafter could not be written to {folder} ({first_line(error)}). "
            "Free some disk space, and run the same command again."
        ) from error


def weights_digest(folder: Path) -> str:
    return file_digest(folder / "model.safetensors")


def stored_dtype(folder: Path) -> str:
    """Return the dtype to write this drafter in again. Only bf16 is kept, as fp16 would not survive it."""
    stored = object_in((folder / "config.json").read_bytes())
    return "bfloat16" if stored.get("dtype", stored.get("torch_dtype")) == "bfloat16" else "float32"


def is_our_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and FORMAT_KEY in object_in(config.read_bytes())


def trained_for(folder: Path) -> str | None:
    """Return the target that a drafter's folder names, if it names one."""
    stored = object_in((folder / "config.json").read_bytes())
    match stored:
        case {"blockdraft_target": str(path)} | {"speculators_config": {"verifier": {"name_or_path": str(path)}}}:
            return path
    return None


def trained_at(folder: Path) -> str | None:
    """Return that target's commit, if it is on the Hub."""
    commit = object_in((folder / "config.json").read_bytes()).get(COMMIT_KEY)
    return commit if isinstance(commit, str) else None


def find_drafter(name: str, key: str, commit: str | None = None) -> ModelFiles:
    given = Path(name).expanduser()
    is_run = (given / "draft" / "config.json").exists() and not (given / "config.json").exists()
    return find_model(str(given / "draft") if is_run else name, key, commit)


def drafter_folder(name: str, key: str, commit: str | None = None) -> Path:
    files = find_drafter(name, key, commit)
    weights = files.matching("model*.safetensors") or files.matching("pytorch_model.bin")
    return files.fetch([*files.matching("config.json"), *weights])


def read_drafter_config(folder: Path, target: TargetSpec, key: str, proposals: int | None = None) -> DrafterConfig:
    with _reading(key, str(folder)):
        return parse_config(read_json(folder / "config.json", "Copy or export it again."), target, proposals)


def read_drafter(
    name: str, target: TargetSpec, key: str = "draft", proposals: int | None = None, commit: str | None = None
) -> Drafter:
    """Load a folder or a Hub id in fp32, on the CPU. `key` is the setting that `name` came from."""
    folder = drafter_folder(name, key, commit)
    with _reading(key, name):
        stored = read_json(folder / "config.json", "Copy or export it again.")
        drafter = build_drafter(parse_config(stored, target, proposals))
        weights = _renamed(_read_weights(folder), ALIASES)
        if stored.get("draft_vocab_size") not in (None, target.vocab_size):
            kept = _kept_tokens(weights["d2t"], stored["draft_vocab_size"], target)
            drafter.keep_tokens(kept, load_vocabulary(target, torch.device("cpu"), torch.float32))
        _drop_target_copies(weights, target, drafter.kept_tokens)
        return _filled(drafter, weights)


@contextmanager
def _reading(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {name} cannot be used. {error}") from error
    except DAMAGE as error:
        raise UserError(f"{key}: {name} is damaged ({first_line(error)}). Copy or export it again.") from error


def _read_weights(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("model*.safetensors"))
    if files:
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    require(
        (folder / "pytorch_model.bin").exists(), "It has no model.safetensors or pytorch_model.bin. Add the weights."
    )
    return torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)  # tensors only: runs no code


def _kept_tokens(offsets: Tensor, count: int, target: TargetSpec) -> Tensor:
    ids = offsets + torch.arange(len(offsets))
    is_right = len(ids) == count and ids[0] >= 0 and ids[-1] < target.vocab_size and (ids.diff() > 0).all()
    require(is_right, "Its d2t does not name draft_vocab_size different tokens of the target. Export it again.")
    return ids


def _drop_target_copies(weights: dict[str, Tensor], target: TargetSpec, kept: Tensor | None) -> None:
    for name in NOT_OURS:
        weights.pop(name, None)
    copies = {name: weights.pop(name) for name in ("embed_tokens.weight", "lm_head.weight") if name in weights}
    if not copies:
        return
    # bf16 is the coarsest form in which a copy is stored.
    vocabulary = load_vocabulary(target, torch.device("cpu"), torch.bfloat16)
    head = vocabulary.head if kept is None else vocabulary.head[kept]
    for name, copy in copies.items():
        original = head if name == "lm_head.weight" else vocabulary.embedding
        require(
            copy.shape == original.shape and torch.allclose(copy.bfloat16(), original, rtol=1e-2, atol=1e-6),
            f"Its {name} differs from the target's, which engines would use. Use the target it was trained for.",
        )
