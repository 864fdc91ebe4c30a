"""A config.yaml from when sentences and paths were masked too, and a job waited only briefly for GPUs."""

import re
from typing import Any

from pipeline.masking import is_secret


def was_masked(value: object) -> bool:
    return any(map(is_secret, re.findall(r"""([\w-]+)(?:["']\s*:\s*|=)["']?\*\*\*""", str(value))))


def without_earlier_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """Unset the wait, or a run would give up on busy GPUs. Its W&B mode stays, as `offline` may have been a choice."""
    match saved:
        case {"target": dict(target), "cluster": {"wait_seconds": 20} as cluster} if "revision" not in target:
            return {**saved, "cluster": {key: value for key, value in cluster.items() if key != "wait_seconds"}}
    return saved
