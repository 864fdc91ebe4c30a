"""The values of `target.options` that stay off an uploaded card: all text but single words, as it may be a path."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.serving.pair import Pair

WITHHELD = "YOUR_VALUE"
WORD = re.compile(r"[\w.+-]*")


def private_options(pair: Pair) -> list[str]:
    found: list[str] = []
    _changed(pair.budget.arguments if pair.budget else {}, found.append)
    return found


def without_private_options(pair: Pair) -> Pair:
    if pair.budget is None:
        return pair
    return replace(pair, budget=replace(pair.budget, arguments=_changed(pair.budget.arguments, lambda _: WITHHELD)))


def _changed(value: Any, change: Callable[[str], str | None]) -> Any:
    if isinstance(value, dict):
        return {name: _changed(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) and not WORD.fullmatch(value) else value
