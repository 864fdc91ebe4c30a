"""Read and write drafters as the folders that serving engines load."""

import json
import pickle
import shutil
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
from pipeline.files import file_digest, object_in, read_json
from pipeline.hub import ModelFiles, find_model
from pipeline.serving.dialects import FORMAT_KEY, FORMAT_VERSION, flat_values, parse_config
from pipeline.serving.known import TENSOR_FILES, is_harmless_file
from pipeline.serving.origin import PRIVATE_OPTIONS, Origin
from pipeline.serving.swapping import replacing_together
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary

ALIASES = {
    **{"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"},  # AngelSpec's, for any drafter
    **{name: f"markov_head.{name}" for name in ("markov_w1", "markov_w2")},  # ModelOpt's
    "confidence_proj": "confidence_head.proj",
}
# speculators stores these beside the drafter. They are its teacher's, or repeat d2t.
NOT_OURS = ("verifier_lm_head.weight", "verifier_norm.weight", "t2d")
# Each form of the weights as its index and its files' pattern. The first that is there is read.
WEIGHT_FORMS = {
    "model.safetensors.index.json": "model*.safetensors",
    "pytorch_model.bin.index.json": "pytorch_model*.bin",
}
# What reading raises when a config holds the wrong kind of value somewhere, or the weights are cut short.
DAMAGE = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
    *(EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError),
)


def _renamed(weights: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        module, dot, rest = name.removeprefix("model.").partition(".")
        ours = modules.get(module, module) + dot + rest
        require(ours not in renamed, f"It has {ours} twice, once as {name}. Keep the one that it was trained with.")
        renamed[ours] = tensor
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


def write_drafter(folder: Path, drafter: Drafter, dtype: torch.dtype) -> None:
    with replacing_drafter(folder) as new:
        save_drafter(new, drafter, dtype, Origin())


@contextmanager
def replacing_drafter(folder: Path) -> Iterator[Path]:
    """Yield a folder to save in. Whenever the job stops, `folder` has the old drafter or the new one, whole."""
    try:
        with replacing_together(folder, "config.json") as new:
            yield new
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The drafter could not be written to {folder} ({first_line(error)}). "
            "Free some disk space, and run the same command again."
        ) from error


def save_drafter(folder: Path, drafter: Drafter, dtype: torch.dtype, origin: Origin) -> None:
    config = drafter.config
    weights = _renamed(drafter.state_dict(), config.stored_names)
    stored = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in weights.items()}
    values = {**config.to_json(), "dtype": str(dtype).removeprefix("torch."), FORMAT_KEY: FORMAT_VERSION}
    if drafter.kept_tokens is not None and drafter.kept_head is not None:
        values["draft_vocab_size"] = len(drafter.kept_tokens)
        stored["lm_head.weight"] = drafter.kept_head.to("cpu", dtype)
        stored["d2t"] = drafter.kept_tokens.cpu() - torch.arange(len(drafter.kept_tokens))  # as offsets
    (folder / "config.json").write_text(json.dumps(values | origin.to_json(), indent=2) + "\n")
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # or no other user's server could read it
    if origin.template_options != origin.public().template_options:
        (folder / PRIVATE_OPTIONS).touch(0o600)
        (folder / PRIVATE_OPTIONS).write_text(json.dumps(origin.template_options))


def weights_digest(folder: Path) -> str:
    return file_digest(folder / "model.safetensors")


def holds_weights_of(folder: Path, drafter: Drafter) -> bool:
    """Tell whether this is an export of the drafter, with any vocabulary."""
    try:
        stored = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError):
        return False
    ours = _renamed(drafter.state_dict(), drafter.config.stored_names)
    return stored.keys() - {"lm_head.weight", "d2t"} == ours.keys() and all(
        torch.equal(stored[name], tensor.to(stored[name].dtype)) for name, tensor in ours.items()
    )


def stored_dtype(folder: Path) -> str:
    """Return the dtype to write this drafter in again. Only bf16 is kept, as fp16 would not survive it."""
    stored = object_in((folder / "config.json").read_bytes())
    return "bfloat16" if stored.get("dtype", stored.get("torch_dtype")) == "bfloat16" else "float32"


def is_our_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and FORMAT_KEY in object_in(config.read_bytes())


def find_drafter(name: str, key: str, commit: str | None = None) -> ModelFiles:
    given = Path(name).expanduser()
    is_run = (given / "draft" / "config.json").exists() and not (given / "config.json").exists()
    return find_model(str(given / "draft") if is_run else name, key, commit)


def drafter_folder(name: str, key: str, commit: str | None = None) -> Path:
    files = find_drafter(name, key, commit)
    with _reading(key, name):
        weights = _weight_files(files)
    return files.fetch([*files.matching("config.json"), *weights])


def read_drafter_config(folder: Path, target: TargetSpec, key: str, proposals: int | None = None) -> DrafterConfig:
    with _reading(key, str(folder)):
        return parse_config(read_json(folder / "config.json", "Copy or export it again."), target, proposals)


def read_drafter(
    name: str, target: TargetSpec, key: str = "draft", proposals: int | None = None, commit: str | None = None
) -> Drafter:
    """Load a folder or a Hub id in fp32, on the CPU. `key` is the setting that `name` came from."""
    files = find_drafter(name, key, commit)
    with _reading(key, name):
        stored = read_json(files.fetch(["config.json"]) / "config.json", "Copy or export it again.")
        drafter = build_drafter(parse_config(stored, target, proposals))
        _check_other_files(files, is_ours=FORMAT_KEY in stored)
        weights = _renamed(_read_weights(files), ALIASES)
        values = flat_values(stored)
        if values.get("markov_rank") == 0:  # a new drafter's bias is zero
            weights = {name: new for name, new in drafter.state_dict().items() if "markov" in name} | weights
        size = values.get("draft_vocab_size", target.vocab_size)
        if "d2t" in weights or size != target.vocab_size:
            kept = _kept_tokens(weights.pop("d2t"), size, target)
            if size != target.vocab_size:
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


def _weight_files(files: ModelFiles) -> list[str]:
    for index, pattern in WEIGHT_FORMS.items():
        found = files.matching(pattern)
        # Saving in one file leaves the index of the former shards behind.
        if files.matching(index) and found != [index.removesuffix(".index.json")]:
            shards = read_json(files.fetch([index]) / index, "Copy it again.")["weight_map"].values()
            found = sorted(set(shards))
            missing = sorted(set(found) - set(files.matching("*")))
            require(not missing, f"It lacks {', '.join(missing[:2])} of its {index}. Copy it again.")
        if found:
            return found
    raise UserError("It has no model.safetensors or pytorch_model.bin. Add the weights.")


def _check_other_files(files: ModelFiles, is_ours: bool) -> None:
    """A file beside the weights may be part of the drafter, as the mask_embedding.pt that engines load is."""
    others = set(files.matching(*TENSOR_FILES) if is_ours else files.matching("*.*")) - set(_weight_files(files))
    others -= {"config.json", *WEIGHT_FORMS, *files.matching("pytorch_model*.bin")}  # the last is a second copy
    unknown = sorted(name for name in others if not is_harmless_file(name))
    require(
        not unknown,
        f"It holds {', '.join(unknown)}, which we do not read, so we might compute something else than was trained. "
        "If that is no part of the drafter, give a copy of the folder without it.",
    )


def _read_weights(files: ModelFiles) -> dict[str, Tensor]:
    names = _weight_files(files)
    folder = files.fetch(names)
    weights: dict[str, Tensor] = {}
    for name in names:
        if name.endswith(".safetensors"):
            shard = load_file(folder / name)
        else:
            shard = torch.load(folder / name, map_location="cpu", weights_only=True)  # tensors only: runs no code
        require(weights.keys().isdisjoint(shard), f"Its {name} repeats weights of another file. Keep one copy.")
        weights |= shard
    return weights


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
