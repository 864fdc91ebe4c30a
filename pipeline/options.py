"""Dataclass fields that users set. Each one's meaning goes into `--help` and docs/configuration.md."""

from dataclasses import MISSING, field
from typing import Any

MOST_LAYERS = 1024  # of a drafter


def option(default: Any, meaning: str) -> Any:
    """Declare a field. `dataclasses.MISSING` makes it required, and `dict` gives each instance an empty one."""
    metadata = {"description": meaning}
    if default is dict:
        return field(default_factory=dict, metadata=metadata)
    if default is MISSING:
        return field(metadata=metadata)
    return field(default=default, metadata=metadata)
