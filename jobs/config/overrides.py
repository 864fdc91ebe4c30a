"""From the overrides that people type, or pass from Python, to Hydra's grammar."""

import re
from collections.abc import Collection
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from jobs.config.values import GROUPS, INPUTS, Values, check_text, flatten
from pipeline.errors import require

# Sections that take new keys without Hydra's `+`. What goes into them is checked later.
OPEN = ("schedule", "drafter", "target.options", "data.template_options")
# Values that are the user's own text, where commas, brackets and spaces are not Hydra's grammar.
TEXT = (
    *INPUTS,
    *("output_dir", "data.cache_dir", "cache.dir", "wandb.name", "wandb.group", "decode.regex", "data.revision"),
    *("target.revision", "data.columns.messages", "data.columns.prompt", "data.columns.response"),
)
MAY_BE_LISTS = ("data.path", "eval.path")
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ITEM = re.compile(rf"\s*({QUOTED}|\[[^\]]*\](?=,|$)|(?:\$\{{[^}}]*\}}|[^,])+)", re.DOTALL)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def for_hydra(override: str, known: Collection[str], sweeping: bool, has_groups: bool) -> str:
    """Rewrite one override. `has_groups` says whether the primary config is ours, which lists every group."""
    written_key, equals, value = override.partition("=")
    key = key_of(override)
    check_text(key, value)
    if written_key.startswith("~") or key.startswith("hydra"):
        return override
    require(equals, f"'{override}' is not a setting. Write settings as key=value.")
    if key in GROUPS and not value.startswith("{"):
        require(value not in ("", "null"), f"{key} is a group. Leave it out to get its default.")
        return f"{key}={value}" if has_groups else override
    is_open = any(f"{key}.".startswith(f"{section}.") for section in OPEN)
    if not is_open and key not in known:
        return override  # a group or variable of the user's own, or a mistake that Hydra will name
    require(value or is_open, f"{key} has no value. Give it one, or write {key}=null to unset it.")
    if key in TEXT:
        choices = _items(value) if sweeping and key != "decode.regex" else [value]
        value = ",".join(_as_text(key, choice) for choice in choices)
    return f"++{key}={value}"


def from_python(settings: Values) -> list[str]:
    overrides = []
    for key, value in flatten(settings):
        is_verbatim = key == "decode.regex" and isinstance(value, str)
        overrides.append(f"{key}={value if is_verbatim else _literal(value)}")
    return overrides


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_literal(item)}" for name, item in value.items()) + "}"
    return "null" if value is None else repr(value)


def _items(text: str) -> list[str]:
    return [item.strip() for item in ITEM.findall(text)]


def _as_text(key: str, value: str) -> str:
    if value == "null":
        return value
    if key in MAY_BE_LISTS and value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_as_text('', item) for item in _items(value[1:-1]))}]"
    # Quotes around the whole text are Hydra's own, except in a regex, which may well ask for a quoted string.
    if key != "decode.regex" and re.fullmatch(QUOTED, value, re.DOTALL):
        return value
    return _quoted(value)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
