"""A LoRA adapter as the target: merged into its base model once, and kept for later commands."""

import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import safe_open

from pipeline.errors import UserError, first_line, require
from pipeline.files import cache_home, object_in, read_json
from pipeline.hub import ADAPTER_CONFIG, local_folder
from pipeline.target.config import read_config
from pipeline.target.fingerprint import files_fingerprint, model_files
from pipeline.target.loading import auto_class, load_config

WEIGHTS = "adapter_model.safetensors"
# What a model needs beside its config and weights. The adapter's own take the place of the base's.
BESIDE = (
    *("tokenizer*.json", "*.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "generation_config.json", "*processor_config.json", "*.py"),
)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def merged(adapter: Path, trust_remote_code: bool) -> Path:
    """Return the folder of the merged model."""
    base = _base_of(adapter, trust_remote_code)
    beside = {file.name: file for folder in (base, adapter) for pattern in BESIDE for file in folder.glob(pattern)}
    own_settings = adapter / "tokenizer_config.json"
    if own_settings.exists() and "chat_template" in object_in(own_settings.read_bytes()):
        # A file of the base's would win over the template in there.
        beside = {name: file for name, file in beside.items() if file.parent == adapter or "template" not in name}
    files = [*model_files(base), adapter / ADAPTER_CONFIG, adapter / WEIGHTS, *sorted(beside.values())]
    folder = cache_home() / "merged" / files_fingerprint(files)[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _merge(base, adapter, trust_remote_code).save_pretrained(partial)
            for name, file in beside.items():
                shutil.copyfile(file, partial / name)
            partial.rename(folder)
    return folder


def base_name(adapter: Path) -> str:
    file = adapter / ADAPTER_CONFIG
    name = read_json(file, "Save the adapter again.").get("base_model_name_or_path")
    require(isinstance(name, str) and name, f"{file} names no base model. Set base_model_name_or_path in it.")
    return str(name)


def _base_of(adapter: Path, trust_remote_code: bool) -> Path:
    file = adapter / ADAPTER_CONFIG
    name = base_name(adapter)
    require(
        not any(adapter.glob("model*.safetensors")),
        f"{adapter} holds both a whole model and an adapter, and engines differ on which they load. Move one out.",
    )
    require(
        (adapter / WEIGHTS).exists(),
        f"{adapter} has no {WEIGHTS}. Save the adapter with save_pretrained().",
    )
    base = local_folder(name, f"base_model_name_or_path in {file}", with_code=trust_remote_code)
    require(not is_adapter(base), f"The base of {adapter} is an adapter too. Merge that one first.")
    require(
        read_config(base, trust_remote_code).quantisation is None,
        f"The base of {adapter}, {name}, is quantised, so nothing can be merged into it. Set base_model_name_or_path "
        f"in {file} to the plain model, or give the merged model that you serve as target.path.",
    )
    return base


def _untie_if_changed(model: Any, adapter: Path) -> None:
    """A change to a tied head or embedding would be merged into both."""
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
            f"{adapter} cannot be merged into {base} ({first_line(error)}). "
            "Give the merged model that you serve as target.path."
        ) from error
    return model
