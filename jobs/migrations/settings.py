"""A config.yaml from when sentences and paths were masked too, and W&B's defaults were saved as values."""

import re
from typing import Any

from pipeline.masking import is_secret


def was_masked(value: object) -> bool:
    return any(map(is_secret, re.findall(r"""([\w-]+)(?:["']\s*:\s*|=)["']?\*\*\*""", str(value))))


def without_wandb_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """Unset them, or they would win over W&B's variables. An online run stays in the project that it is in."""
    match saved:
        case {"target": dict(target), "wandb": {"mode": "offline" | "disabled"}} if "revision" not in target:
            usual = {"mode": "offline", "project": "blockdraft"}
            return {**saved, "wandb": {key: value for key, value in saved["wandb"].items() if value != usual.get(key)}}
    return saved
