"""Dataclass fields that users set. Each one's meaning goes into `--help`."""

from dataclasses import MISSING, field
from typing import Any

MOST_LAYERS = 1024  # of a drafter


def option(default: Any, meaning: str) -> Any:
    """Declare a field. `dataclasses.MISSING` makes it required, and a function gives each instance its own value."""
    metadata = {"description": meaning}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    if default is MISSING:
        return field(metadata=metadata)
    return field(default=default, metadata=metadata)
