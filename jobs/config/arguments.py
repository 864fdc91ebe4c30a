"""A command line, or a Python call's dict, as what Hydra is to compose."""

import json
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from jobs.config.schema import INPUTS, TEXT
from jobs.config.secrets import remember_secrets
from jobs.config.values import GROUPS, Values, check_text, flatten, is_setting
from pipeline.errors import UserError, require

OPTIONS = ("target.options.", "target.llamacpp_options.", "data.template_options.")  # which we pass on as they are
MAY_BE_LISTS = ("data.path", "eval.path", "eval.against")
ITEMS = re.compile(r"""\s*('[^']*'|"[^"]*"|\[[^\]]*\](?=,|$)|(?:\$\{[^}]*\}|[^,])+)""")


@dataclass(frozen=True)
class Arguments:
    flags: Namespace  # Hydra's own
    overrides: list[str]  # in Hydra's grammar
    values: Values  # the settings from Python, by dotted key. Only its groups and variables go through Hydra.
    deleted: list[str]  # the settings of `~key`, which may lie in layers that Hydra does not compose


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def read_arguments(arguments: Sequence[str], from_python: Values | None = None) -> Arguments:
    values = {}
    arguments = list(arguments)
    for key, value in flatten(from_python or {}):
        if not is_setting(key.lstrip("+")) or (key_of(key) in GROUPS and isinstance(value, str)):
            arguments.append(f"{key}={_quoted(value) if isinstance(value, str) else json.dumps(value)}")
        elif value != {} or key.startswith(OPTIONS):  # an empty section changes nothing
            values[key_of(key)] = value
    for argument in arguments:  # before any message can quote one
        key, _, text = argument.partition("=")
        if re.fullmatch(r"[\w.@+~-]+", key):
            remember_secrets({key_of(key): text.strip("'\"")})
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(arguments)
    require(not flags.experimental_rerun, "--experimental-rerun reads a pickle. Run the same command again instead.")
    flags.multirun |= "hydra.mode=MULTIRUN" in flags.overrides
    deletions = [one for one in flags.overrides if one[:1] == "~" and is_setting(key_of(one))]
    deletions = [one for one in deletions if key_of(one) not in GROUPS]
    overrides = [_for_hydra(override, flags) for override in flags.overrides if override not in deletions]
    return Arguments(flags, overrides, values, [key_of(deletion) for deletion in deletions])


def _refuse(message: str) -> NoReturn:
    raise UserError(f"The command line cannot be read ({message}). Write settings as key=value, and see --help.")


def _for_hydra(override: str, flags: Namespace) -> str:
    """Rewrite an override in Hydra's grammar. Hydra composes no defaults, so each setting is added with `++`."""
    _, equals, value = override.partition("=")
    key = key_of(override)
    check_text(key, value)
    if override.startswith("~") or key.startswith("hydra"):
        return override
    require(equals, f"'{override}' is not a setting. Write settings as key=value.")
    if key in GROUPS and not value.startswith("{"):
        require(value not in ("", "null"), f"{key} is a group. Leave it out to get its default.")
        return override if flags.config_name or flags.config_path else f"{key}={value}"
    if not is_setting(key):
        return override  # a group or variable of the user's own, or a mistake that Hydra will name
    require(value or key.startswith(OPTIONS), f"{key} has no value. Give it one, or write {key}=null to unset it.")
    if key == "decode.regex" and value != "null":  # it may well ask for a quoted string, or hold commas
        value = _quoted(value)
    elif key in (*INPUTS, *TEXT):
        choices = _items(value) if flags.multirun else [value]
        value = ",".join(_as_text(choice, key in MAY_BE_LISTS) for choice in choices)
    return f"++{key}={value}"


def _as_text(value: str, may_be_list: bool = False) -> str:
    """Quote the user's text, whose commas, brackets and spaces are not Hydra's grammar, unless it is quoted."""
    with suppress(HydraException):
        read: Any = parsed(f"key={value}")._value
        if value == "null" or isinstance(read, QuotedString):
            return value
    if may_be_list and value.startswith("[") and value.endswith("]"):
        return f"[{','.join(map(_as_text, _items(value[1:-1])))}]"
    return _quoted(value)


def parsed(override: str) -> Override:
    return OverridesParser.create().parse_override(override)


def _items(text: str) -> list[str]:
    return [item.strip() for item in ITEMS.findall(text)]


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
