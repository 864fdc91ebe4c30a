"""Read and write drafters as the folders that serving engines load."""

import json
import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.dialects import FORMAT_KEY, FORMAT_VERSION, parse_config
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError, first_line, require
from pipeline.files import replacing
from pipeline.hub import local_folder
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary

ALIASES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}  # AngelSpec's, for any drafter
# speculators stores these beside the drafter. They are the target's, or map a vocabulary onto itself.
NOT_OURS = ("verifier_lm_head.weight", "verifier_norm.weight", "d2t", "t2d")


def _renamed(weights: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    parts = ((name.removeprefix("model.").partition("."), tensor) for name, tensor in weights.items())
    return {modules.get(module, module) + dot + rest: tensor for (module, dot, rest), tensor in parts}


def drafter_with(config: DrafterConfig, weights: dict[str, Tensor]) -> Drafter:
    """Engines ignore unknown weights and do not report missing ones, so this is the only check that they get."""
    drafter = build_drafter(config)
    shapes = {name: tensor.shape for name, tensor in drafter.state_dict().items()}
    extra, missing = sorted(weights.keys() - shapes), sorted(shapes.keys() - weights)
    require(not extra, f"It has weights that {config.kind} has no place for: {', '.join(extra[:4])}. Check its config.")
    require(not missing, f"It lacks weights that {config.kind} needs: {', '.join(missing[:4])}. Check its config.")
    for name, shape in shapes.items():
        found = weights[name].shape
        require(found == shape, f"Its {name} has shape {list(found)}, but its config.json implies {list(shape)}.")
    drafter.load_state_dict(weights)
    return drafter


def write_drafter(folder: Path, drafter: Drafter, dtype: torch.dtype) -> None:
    config, weights = drafter.config, drafter.state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    stored = {
        name: tensor.to("cpu", dtype).contiguous() for name, tensor in _renamed(weights, config.stored_names).items()
    }
    with replacing(folder / "model.safetensors") as file:
        save_file(stored, file, metadata={"format": "pt"})
    values = {**config.to_json(), "dtype": str(dtype).removeprefix("torch."), FORMAT_KEY: FORMAT_VERSION}
    with replacing(folder / "config.json") as file:
        file.write_text(json.dumps(values, indent=2) + "\n")


def is_our_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.exists() and FORMAT_KEY in config.read_text(errors="replace")


def drafter_folder(name: str, key: str) -> Path:
    return local_folder(name, key, also=("pytorch_model.bin",))


def read_drafter(name: str, target: TargetSpec, key: str = "draft", proposals: int | None = None) -> Drafter:
    """`name` is a folder or a Hub id, and `key` the setting that it came from. The result is fp32, on the CPU."""
    folder = drafter_folder(name, key)
    try:
        config = parse_config(json.loads((folder / "config.json").read_text()), target, proposals)
        weights = _renamed(_read_weights(folder), ALIASES)
        _drop_target_copies(weights, target)
        return drafter_with(config, weights)
    except UserError as error:
        raise UserError(f"{key}: {name} cannot be used. {error}") from error
    except (ValueError, TypeError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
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
