"""A command's arguments, told apart into Hydra's flags and its overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from hydra._internal.utils import get_args_parser

from jobs.config.overrides import for_hydra, key_of
from jobs.config.secrets import is_secret, remember_secrets
from jobs.config.values import default_values, flatten
from pipeline.errors import UserError, require

CONF = Path(__file__).parents[2] / "conf"
PRIMARY = "config"
SWEEP_FOLDER = "hydra.sweep.dir"


@dataclass(frozen=True)
class Arguments:
    flags: list[str]
    overrides: list[str]  # in Hydra's grammar
    config_name: str
    sweeping: bool
    only_shows: bool  # as --cfg and --info do

    def for_running(self) -> "Arguments":
        showing = re.compile(r"-c|-i|-p|--(cfg|info|resolve|package)(=.*)?")
        flags: list[str] = []
        is_dropped = False
        for flag in self.flags:
            if flag.startswith("-"):
                is_dropped = showing.fullmatch(flag) is not None
            if not is_dropped:
                flags.append(flag)
        return replace(self, flags=flags, only_shows=False)


def read_arguments(arguments: Sequence[str]) -> Arguments:
    for argument in arguments:  # before any message can quote one
        key, _, value = argument.partition("=")
        remember_secrets({key: value.strip("'\"")} if is_secret(key) and not value.startswith("$") else argument)
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    parsed = parser.parse_intermixed_args(arguments)
    require(not parsed.experimental_rerun, "--experimental-rerun reads a pickle. Run the same command again instead.")
    flags = [argument for argument in arguments if argument not in parsed.overrides]

    config_name = (parsed.config_name or PRIMARY).removesuffix(".yaml")
    config_path = parsed.config_path
    # Hydra would take our config.yaml before the user's of the same name.
    if parsed.config_name and parsed.config_dir and (Path(parsed.config_dir) / f"{config_name}.yaml").exists():
        config_path = config_path or parsed.config_dir
    if config_path is not None:
        # Hydra would look for a relative one beside our code, and no longer find our groups.
        flags += [f"--config-path={Path(config_path).resolve()}"]
        if parsed.config_dir in (None, config_path):
            flags += [f"--config-dir={CONF}"]

    sweeping = parsed.multirun or "hydra.mode=MULTIRUN" in parsed.overrides
    # Hydra would write the settings, secrets and all, into a sweep's folder.
    overrides = [override for override in parsed.overrides if key_of(override) != SWEEP_FOLDER]
    folders = [override.partition("=")[2] for override in parsed.overrides if key_of(override) == SWEEP_FOLDER]
    if sweeping and folders and "output_dir" not in map(key_of, overrides):
        overrides.append(f"output_dir={folders[-1]}")
    known = dict(flatten(default_values()))
    has_groups = config_path is None and config_name == PRIMARY
    return Arguments(
        flags=flags,
        overrides=[for_hydra(override, known, sweeping, has_groups) for override in overrides],
        config_name=config_name,
        sweeping=sweeping,
        only_shows=bool(parsed.cfg or parsed.info),
    )


def _refuse(message: str) -> NoReturn:
    raise UserError(f"The command line cannot be read ({message}). Write settings as key=value, and see --help.")
