"""Turn a folder or a Hub id into a local folder."""

import re
from functools import cache
from pathlib import Path

from pipeline.errors import UserError, first_line, require

MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt")
ADAPTER_CONFIG = "adapter_config.json"


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def local_folder(name: str, key: str, with_code: bool = False, also: tuple[str, ...] = ()) -> Path:
    """Find or fetch a model. `key` is the setting that `name` came from, for the message when there is none."""
    folder = Path(name).expanduser()
    if not folder.exists() and looks_like_hub_id(name):
        folder = _download(name, key, MODEL_FILES + also + (("*.py",) if with_code else ()))
    require(folder.is_dir(), f"{key}: there is no folder {name}. Give a model's folder or its Hub id.")
    require(_has_config(folder), f"{key}: {name} has no config.json. Give the folder that holds it.")
    return folder.resolve()


def described_folder(name: str, key: str, files: tuple[str, ...]) -> Path:
    """Likewise, with no more than a model's config and these files."""
    folder = Path(name).expanduser()
    if folder.exists() or not looks_like_hub_id(name):
        return local_folder(name, key)
    folder = _download(name, key, ("config.json", ADAPTER_CONFIG, *files), with_weights=False)
    require(_has_config(folder), f"{key}: {name} has no config.json. Give a causal language model.")
    return folder


def portable_name(name: str, folder: Path) -> str:
    """Return what other nodes should open: a local folder's absolute path, or the Hub id for them to fetch."""
    return str(folder) if Path(name).expanduser().exists() else name


@cache
def _download(name: str, key: str, patterns: tuple[str, ...], with_weights: bool = True) -> Path:
    from huggingface_hub import snapshot_download

    # A complete copy in the cache is used as it is: a run needs no network, and its target cannot change under it.
    try:
        cached = Path(
            snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*", local_files_only=True)
        )
        if _is_complete(cached) or (not with_weights and _has_config(cached)):
            return cached
    except OSError:
        pass
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:  # the Hub client raises its own, httpx's and the system's
        raise UserError(
            f"{key}: {name} is not a folder here and could not be fetched from the Hub ({first_line(error)}). "
            "Check the spelling and the network; for a private or gated model, set HF_TOKEN."
        ) from error


def _is_complete(folder: Path) -> bool:
    shards = [file.name for file in folder.glob("*.safetensors")]
    total = re.search(r"-of-(\d+)", shards[0]) if shards else None
    return _has_config(folder) and len(shards) >= (int(total[1]) if total else 1)


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists()
