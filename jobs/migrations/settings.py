"""A config.yaml from when sentences and paths were masked too, and two sections had other defaults."""

import re
from typing import Any

from pipeline.masking import is_secret


def was_masked(value: object) -> bool:
    return any(map(is_secret, re.findall(r"""([\w-]+)(?:["']\s*:\s*|=)["']?\*\*\*""", str(value))))


def without_earlier_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """Unset them, or a run would give up on busy GPUs and ignore W&B's variables. An online one keeps its project."""
    match saved:
        case {"target": dict(target), "cluster": dict(cluster), "wandb": dict(wandb)} if "revision" not in target:
            usual = {} if wandb.get("mode") == "online" else {"mode": "offline", "project": "blockdraft"}
            return {
                **saved,
                "cluster": {key: value for key, value in cluster.items() if (key, value) != ("wait_seconds", 20)},
                "wandb": {key: value for key, value in wandb.items() if value != usual.get(key)},
            }
    return saved
