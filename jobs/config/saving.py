"""config.yaml: the settings that a job ran with, and that `train output_dir=RUN` goes on with."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jobs.config.arguments import OPTIONS
from jobs.config.schema import INPUTS, LOOKUP, Settings
from jobs.config.secrets import SHORTEST, masked
from jobs.config.values import Values, flatten, set_value, values_of
from jobs.folders.paths import anchored, lasting_path
from pipeline.errors import UserError, first_line, require
from pipeline.files import replacing
from pipeline.masking import MASK

INTERPOLATION = "\0"  # stands for our own `${` while the user's are escaped. No setting can hold it.


def save_config(settings: Settings, folder: Path, command: str) -> None:
    """Write config.yaml or, if that is someone else's, config.COMMAND.yaml."""
    free = [file for file in _candidates(folder, command) if not os.path.lexists(file)]
    file = saved_file(folder, command) or next(iter(free), None)
    if file is None:
        raise UserError(
            f"{folder} holds a config.yaml and a config.{command}.yaml of yours. Choose another output_dir."
        )
    _write(file, _header(command), _with_absolute_paths({**values_of(settings), "output_dir": str(folder)}))


def save_recipe(settings: Settings, keys: Collection[str], file: Path) -> None:
    """Write these keys alone. The file works as a primary config, and as a choice of the group `experiment`."""
    values = _with_absolute_paths(values_of(settings))
    recipe: Values = {}
    for key, value in flatten(values):
        # The schedule and the mappings of options are kept whole, as their parts have no defaults to fall back on.
        is_wanted = key in keys or key.startswith("schedule.")
        if is_wanted and key != "output_dir" and not key.startswith(OPTIONS):
            set_value(recipe, key, value)
    for section, name in (("target", "options"), ("target", "llamacpp_options"), ("data", "template_options")):
        if values[section][name]:
            set_value(recipe, f"{section}.{name}", values[section][name])
    _write(file, "# @package _global_\n# Written by blockdraft plan.\n", recipe)


def shown_settings(settings: Settings, section: str | None) -> str:
    """Return what `--cfg job` prints."""
    config = OmegaConf.create(_escaped(masked(values_of(settings))))
    shown = OmegaConf.select(config, section) if section not in (None, "_global_") else config
    return OmegaConf.to_yaml(shown) if OmegaConf.is_config(shown) else f"{shown}\n"


def _write(file: Path, header: str, values: Values) -> None:
    text = OmegaConf.to_yaml(OmegaConf.create(_escaped(masked(values, _from_environment))))
    with replacing(file) as partial:
        partial.write_text(header + text, encoding="utf-8")


def saved_file(folder: Path, command: str) -> Path | None:
    header = _header(command).strip().encode()
    for file in _candidates(folder, command):
        if file.is_file() and header in file.read_bytes():
            return file
    return None


def read_saved(file: Path) -> Values:
    cure = "Mend it, or delete it and give the run's settings again."
    try:
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, ValueError, OSError, OmegaConfBaseException) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}). {cure}") from error
    require(isinstance(values, dict) and "schedule" in values, f"{file} does not hold a run's settings. {cure}")
    return values


def _header(command: str) -> str:
    return f"# Written by blockdraft {command}, which replaces this file when it runs here again.\n"


def _candidates(folder: Path, command: str) -> list[Path]:
    return [folder / "config.yaml", folder / f"config.{command}.yaml"]


def _with_absolute_paths(values: Values) -> Values:
    """Make the file mean the same from any working directory."""
    for key in (*INPUTS, "data.cache_dir", "cache.dir"):
        section, _, name = key.rpartition(".")
        owner = values[section] if section else values
        if isinstance(owner[name], list):
            owner[name] = [path if (name, path) == ("against", LOOKUP) else anchored(path) for path in owner[name]]
        elif owner[name]:
            owner[name] = anchored(owner[name]) if key in INPUTS else str(lasting_path(owner[name]))
    return values


def _from_environment(secret: str) -> str:
    """Return the interpolation that reads this secret from the environment, or the mask if it is not there."""
    names = [name for name, value in os.environ.items() if value == secret and name.isidentifier()]
    return f"{INTERPOLATION}oc.env:{min(names)}}}" if names and len(secret) > SHORTEST else MASK


def _escaped(value: Any) -> Any:
    """Keep a `${` in the user's text from being read as an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(rf"(\\*){INTERPOLATION}", r"\1\1${", re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
