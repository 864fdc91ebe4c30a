"""A LoRA adapter as the target: merged into its base model once, and kept for later commands."""

import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from pipeline.errors import UserError, first_line, in_one_line, require
from pipeline.files import cache_home, digest, object_in, read_json
from pipeline.hub import ADAPTER_CONFIG, ModelFiles, find_model
from pipeline.target.config import read_config
from pipeline.target.contents import CODE, TOKENIZER, describing_files, weight_files
from pipeline.target.fingerprint import digests_of
from pipeline.target.loading import auto_class, load_config

WEIGHTS = "adapter_model.safetensors"
# What a model needs beside its config and weights. The adapter's own take the place of the base's.
BESIDE = (*TOKENIZER, "generation_config.json", "*processor_config.json")


def is_adapter(files: ModelFiles) -> bool:
    return bool(files.matching(ADAPTER_CONFIG))


def base_of(adapter: ModelFiles) -> ModelFiles:
    file = adapter.fetch([ADAPTER_CONFIG]) / ADAPTER_CONFIG
    settings = read_json(file, "Save the adapter again.")
    name = settings.get("base_model_name_or_path")
    require(isinstance(name, str) and name, f"{file} names no base model. Set base_model_name_or_path in it.")
    base = find_model(str(name), f"base_model_name_or_path in {file}", settings.get("revision"))
    require(not is_adapter(base), f"The base of {adapter.name} is an adapter too. Merge that one first.")
    return base


def merged(adapter: ModelFiles, trust_remote_code: bool, with_weights: bool = True) -> Path:
    """Return the folder of the merged model, or one with its config and tokenizer alone."""
    base = base_of(adapter)
    base_folder = base.fetch(describing_files(base))
    _check_can_merge(adapter, base, trust_remote_code)
    beside = _files_beside(adapter, base)
    digests = digests_of(base, ["config.json", *(weight_files(base) if with_weights else ())])
    digests |= digests_of(adapter, [ADAPTER_CONFIG, *([WEIGHTS] if with_weights else ())])
    for name, owner in beside.items():
        digests |= digests_of(owner, [name])
    folder = cache_home() / "merged" / digest(list(digests.values()))[:16]
    if not with_weights:
        beside["config.json"] = base
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_whole(folder, ["config.json", *beside], with_weights):
                return folder
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            try:
                if with_weights:
                    _save(_merge(base_folder, adapter.fetch([]), trust_remote_code), partial)
                for name, owner in beside.items():
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(owner.fetch([]) / name, partial / name)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{adapter.name}, merged into its base, could not be written to {folder.parent} ({first_line(error)}). "
            "Free some disk space there, or set XDG_CACHE_HOME to a folder with room for the whole model."
        ) from error
    return folder


def _is_whole(folder: Path, names: list[str], with_weights: bool) -> bool:
    """Tell whether the merged model has all its files. Whoever clears a cache may delete only the large ones."""
    try:
        for name in weight_files(ModelFiles(str(folder))) if with_weights else ():
            safe_open(folder / name, "pt")  # which checks the file's length
    except (UserError, SafetensorError):
        return False
    return all((folder / name).is_file() for name in names)


def _save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)  # or no other user's server could read it


def _files_beside(adapter: ModelFiles, base: ModelFiles) -> dict[str, ModelFiles]:
    """Return whose each file is."""
    inherited = set(base.matching(*BESIDE, CODE)) & set(describing_files(base))
    own = adapter.matching(*BESIDE, CODE)
    settings = adapter.fetch(own) / "tokenizer_config.json"
    if settings.exists() and "chat_template" in object_in(settings.read_bytes()):
        # A file of the base's would win over the template in there.
        inherited = {name for name in inherited if "template" not in name}
    return {name: adapter if name in own else base for name in sorted({*inherited, *own})}


def _check_can_merge(adapter: ModelFiles, base: ModelFiles, trust_remote_code: bool) -> None:
    require(
        not adapter.matching("model*.safetensors"),
        f"{adapter.name} holds both a whole model and an adapter, and engines differ on which they load. Move one out.",
    )
    require(adapter.matching(WEIGHTS), f"{adapter.name} has no {WEIGHTS}. Save the adapter with save_pretrained().")
    require(
        read_config(base.fetch([]), trust_remote_code).quantisation is None,
        f"The base of {adapter.name}, {base.name}, is quantised, so nothing can be merged into it. Set "
        f"base_model_name_or_path in its {ADAPTER_CONFIG} to the plain model, or give the merged model that you serve "
        "as target.path.",
    )


def _untie_if_changed(model: Any, adapter: Path) -> None:
    """Untie the head from the embedding if the adapter changes either, or the change would go into both."""
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    names = [name for name, module in model.named_modules() if module in (head, embedding)]
    with safe_open(adapter / WEIGHTS, "pt") as opened:
        is_changed = any(f"{name}." in stored for stored in opened.keys() for name in names)  # noqa: SIM118
    if is_changed and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _merge(base: Path, adapter: Path, trust_remote_code: bool) -> Any:
    from peft import PeftConfig, PeftModel

    try:
        loader = auto_class(load_config(base, trust_remote_code))
        model = loader.from_pretrained(base, dtype="auto", trust_remote_code=trust_remote_code, use_safetensors=True)
        settings = PeftConfig.from_pretrained(str(adapter))
        if not getattr(settings, "ensure_weight_tying", False):
            _untie_if_changed(model, adapter)
        adapted = PeftModel(model, settings)
        report = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
        unmatched = [*report.missing_keys, *report.unexpected_keys]
        require(
            not unmatched,
            f"{adapter} does not fit {base}: {len(unmatched)} weights, such as {unmatched[:1]}, have no counterpart. "
            "Check its base_model_name_or_path.",
        )
        model = adapted.merge_and_unload()
    except UserError:
        raise
    except Exception as error:  # peft passes on the errors of torch, safetensors and Transformers
        raise UserError(
            f"{adapter} cannot be merged into {base} ({in_one_line(error)}). "
            "Give the merged model that you serve as target.path."
        ) from error
    return model
