"""Read and write drafters as the folders that serving engines load."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError, first_line, require
from pipeline.files import object_in, read_json, replacing, write_json
from pipeline.hub import local_folder
from pipeline.serving.card import target_on_card
from pipeline.serving.dialects import FORMAT_KEY, FORMAT_VERSION, parse_config
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary

ALIASES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}  # AngelSpec's, for any drafter
# speculators stores these beside the drafter. They are the target's, or map a vocabulary onto itself.
NOT_OURS = ("verifier_lm_head.weight", "verifier_norm.weight", "d2t", "t2d")
TARGET_KEY = "blockdraft_target"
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
    """Check the weights and load them. Engines ignore unknown weights, and do not report missing ones."""
    drafter = build_drafter(config)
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


def write_drafter(folder: Path, drafter: Drafter, dtype: torch.dtype, target_path: str | None = None) -> None:
    config = drafter.config
    weights = _renamed(drafter.state_dict(), config.stored_names)
    stored = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in weights.items()}
    values = {**config.to_json(), "dtype": str(dtype).removeprefix("torch."), FORMAT_KEY: FORMAT_VERSION}
    if target_path is not None:
        values[TARGET_KEY] = target_path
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


def is_our_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and FORMAT_KEY in object_in(config.read_bytes())


def trained_for(folder: Path) -> str | None:
    """Return the target that a drafter's folder names, if it names one."""
    stored = object_in((folder / "config.json").read_bytes())
    match stored:
        case {"blockdraft_target": str(path)} | {"speculators_config": {"verifier": {"name_or_path": str(path)}}}:
            return path
    return target_on_card(folder)


def drafter_folder(name: str, key: str) -> Path:
    given = Path(name).expanduser()
    if (given / "draft" / "config.json").exists() and not (given / "config.json").exists():  # a run's folder
        return (given / "draft").resolve()
    return local_folder(name, key, also=("pytorch_model.bin",))


def read_drafter(name: str, target: TargetSpec, key: str = "draft", proposals: int | None = None) -> Drafter:
    """Load a folder or a Hub id in fp32, on the CPU. `key` is the setting that `name` came from."""
    folder = drafter_folder(name, key)
    try:
        config = parse_config(read_json(folder / "config.json", "Copy or export it again."), target, proposals)
        weights = _renamed(_read_weights(folder), ALIASES)
        _drop_target_copies(weights, target)
        return drafter_with(config, weights)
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


def _drop_target_copies(weights: dict[str, Tensor], target: TargetSpec) -> None:
    for name in NOT_OURS:
        weights.pop(name, None)
    copies = {name: weights.pop(name) for name in ("embed_tokens.weight", "lm_head.weight") if name in weights}
    if not copies:
        return
    # bf16 is the coarsest form in which a copy is stored.
    vocabulary = load_vocabulary(target, torch.device("cpu"), torch.bfloat16)
    for name, copy in copies.items():
        original = vocabulary.head if name == "lm_head.weight" else vocabulary.embedding
        require(
            copy.shape == original.shape and torch.allclose(copy.bfloat16(), original, rtol=1e-2, atol=1e-6),
            f"Its {name} differs from the target's, which engines would use. Use the target it was trained for.",
        )
