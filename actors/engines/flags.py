"""Spell an engine's Python options as its server's flags."""

import json
from collections.abc import Callable
from typing import Any


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(options: dict[str, Any], can_be_negated: Callable[[str], bool]) -> list[str]:
    """A switch that has no `--no-` form is off unless it is given."""
    words = []
    for name, value in options.items():
        if value is True:
            words.append(flag_of(name))
        elif value is False:
            words += [flag_of(f"no_{name}")] if can_be_negated(name) else []
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            words += [flag_of(name), *(item if isinstance(item, str) else json.dumps(item) for item in items)]
    return words
