"""Hydra overrides -> Settings, or one message that says what is wrong with them."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from jobs.settings import Settings
from pipeline.errors import UserError, first_line, require

GROUPS = ("drafter", "target", "data", "schedule", "cluster", "experiment")
# Sections that take new keys without Hydra's `+`. What goes into them is checked later.
OPEN = ("schedule.", "drafter.", "target.options.", "data.template_options.")
# Values that are the user's own text, where commas, brackets and spaces are not Hydra's grammar.
TEXT = (
    *(
        "output_dir",
        "draft",
        "checkpoint",
        "target.path",
        "train.init_from",
        "data.cache_dir",
        "cache.dir",
        "wandb.name",
    ),
    *("decode.json_schema", "decode.regex", "decode.ebnf", "data.path", "eval.path"),
    *("data.columns.messages", "data.columns.prompt", "data.columns.response"),
)
MAY_BE_LISTS = ("data.path", "eval.path")


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def suggestion(key: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(key, known, 1) or [name for name in known if name.endswith(f".{key}")]
    return f"Did you mean {close[0]}?" if close else "docs/configuration.md lists the settings."


def _for_hydra(override: str, known: list[str]) -> str:
    key, equals, value = override.partition("=")
    require(equals or key.startswith("~"), f"'{override}' is not a setting. Write settings as key=value.")
    name = key.lstrip("+~")
    if name.startswith(OPEN) and key == name:
        return f"++{override}"
    is_known = name in GROUPS or name.startswith(OPEN) or any(f"{other}.".startswith(f"{name}.") for other in known)
    require(is_known, f"There is no setting {name}. {suggestion(name, [*known, *GROUPS])}")
    require(name not in GROUPS or value != "null", f"{name} is a group. Leave it out to get its default.")
    require(value or not equals, f"{name} has no value. Give it one, or write {name}=null to unset it.")
    if name not in TEXT or value == "null" or not equals:
        return override
    if name in MAY_BE_LISTS and value.startswith("[") and value.endswith("]"):
        items = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+)""", value[1:-1])
        return f"{key}=[{','.join(_quoted(item.strip()) for item in items)}]"
    return f"{key}={_quoted(value, keep_quotes=name == 'decode.regex')}"


def _quoted(text: str, keep_quotes: bool = False) -> str:
    """As a Hydra string. Quotes around the whole text are taken to be Hydra's own, unless they are to be kept."""
    if not keep_quotes and re.fullmatch("'[^']*'|\"[^\"]*\"", text):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def read_settings(overrides: Sequence[str]) -> Settings:
    try:
        with initialize_config_module("conf", version_base=None):
            known = [key for key, _ in flatten(_plain(compose("config")))]
            values = _plain(compose("config", [_for_hydra(override, known) for override in overrides]))
        return TypeAdapter(Settings).validate_python(values)
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        raise UserError(f"There is no {group} '{name}'. Choose one of: {', '.join(error.options or ())}.") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(
            f"The settings cannot be read: {first_line(error)}. Write key=value, and lists as [a,b]."
        ) from error
    except ValidationError as error:
        raise UserError(explain(error)) from error


def explain(error: ValidationError, prefix: str = "") -> str:
    problem = error.errors()[0]
    key = prefix + ".".join(str(part) for part in problem["loc"] if part != "str")
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return f"There is no setting {key}. docs/configuration.md lists the settings."
    if problem["type"] == "missing":
        return f"{key} is missing. Set it."
    return f"{key} is {problem['input']!r}. {problem['msg'].replace('Input should', 'It should')}."


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=True)
