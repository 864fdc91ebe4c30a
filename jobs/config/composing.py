"""Have Hydra compose what the user wrote: groups, recipes and overrides, with no defaults under them."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf

from jobs.config.arguments import Arguments, key_of, parsed
from jobs.config.merging import Written
from jobs.config.secrets import remember_secrets, scrubbed
from jobs.config.values import CONF, GROUPS, is_among, no_such_setting, set_value
from pipeline.errors import UserError, first_line, require

PRIMARY = "config"
FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")
# Left to itself, Hydra would write the settings, secrets and all, into each job's folder, and take over the logging.
QUIET = ("hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")


def compose(arguments: Arguments, task: Callable[[Written], None]) -> None:
    """Call `task` once, or for each job of a sweep. Hydra's own interpolations can be resolved within it."""
    errors: list[UserError] = []

    def call(config: DictConfig) -> None:
        try:
            task(_written(config, arguments))
        except UserError as error:  # Hydra would print the overrides, secrets and all
            errors.append(error)

    with _hydra(arguments) as (hydra, name), tempfile.TemporaryDirectory() as scratch:
        overrides = [override for override in arguments.overrides if key_of(override) not in FOLDERS]
        ours = [*QUIET, *(f"{key}='{scratch}'" for key in FOLDERS)]
        ours = [override for override in ours if key_of(override) not in map(key_of, overrides)]
        run = hydra.multirun if arguments.flags.multirun else hydra.run
        run(name, call, [*ours, *overrides], with_log_configuration=False)
    if errors:
        raise errors[0]


def hydras_own_text(arguments: Arguments) -> str:
    """Return what `--hydra-help`, `--info`, `--shell-completion` or `--cfg hydra` prints."""
    flags = arguments.flags
    with _hydra(arguments) as (hydra, name), redirect_stdout(io.StringIO()) as shown:
        if flags.hydra_help:
            hydra.hydra_help(name, get_args_parser(), flags)
        elif flags.info:
            hydra.show_info(flags.info, name, arguments.overrides)
        elif flags.shell_completion:
            hydra.shell_completion(name, flags.overrides)
        else:
            hydra.show_cfg(name, arguments.overrides, "hydra", flags.package, flags.resolve)
    for name, value in re.findall(r"^[ -]*([\w-]+): ['\"]?(.*?)['\"]?$", shown.getvalue(), re.MULTILINE):
        remember_secrets({name: value})  # Hydra's own settings, such as a launcher's
    return scrubbed(shown.getvalue())


@contextmanager
def _hydra(arguments: Arguments) -> Iterator[tuple[Hydra, str]]:
    """Yield Hydra and the primary config's name. Our groups come before the user's, unless the primary is theirs."""
    flags = arguments.flags
    name = _primary(arguments)
    is_theirs = flags.config_name and flags.config_dir and Path(flags.config_dir, f"{name}.yaml").exists()
    folders = [flags.config_path, flags.config_dir if is_theirs else None, CONF, flags.config_dir]
    first, *others = dict.fromkeys(Path(folder).resolve() for folder in folders if folder)
    for folder in (first, *others):
        require(folder.is_dir(), f"There is no folder {folder} to take configs from. Check the path.")
    search_path = create_config_search_path(str(first))
    for folder in others:
        search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
    version.setbase("1.3")
    try:
        yield Hydra.create_main_hydra2("blockdraft", search_path), name
    except UserError:
        raise
    except Exception as error:  # Hydra passes on whatever YAML, OmegaConf and its parser raise
        raise UserError(_explain(error)) from error
    finally:
        GlobalHydra.instance().clear()


def _primary(arguments: Arguments) -> str:
    return str(arguments.flags.config_name or PRIMARY).removesuffix(".yaml")


def _written(config: DictConfig, arguments: Arguments) -> Written:
    hydra: Any = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)  # unresolved, as they were typed
    chosen = {group: name for group, name in hydra.runtime.choices.items() if not group.startswith("hydra")}
    values: Any = OmegaConf.to_container(config)
    for key, value in arguments.values.items():
        set_value(values, key, value)
    typed = {key_of(override) for override in overrides} - chosen.keys()
    own_folder = FOLDERS[arguments.flags.multirun]
    folders = [str(parsed(one).value()) for one in arguments.overrides if key_of(one) == own_folder]
    if folders and values.get("output_dir") in (None, "${hydra:runtime.output_dir}"):
        values["output_dir"] = folders[-1].replace("${hydra.", "${hydra:")
    again = {key_of(one): parsed(one).value() for one in overrides if is_among(key_of(one), arguments.deleted)}
    written = Written(
        values=values,
        typed=frozenset({*typed, *arguments.values, *arguments.deleted}),
        deleted=arguments.deleted,
        added_again=again | {key: value for key, value in arguments.values.items() if is_among(key, arguments.deleted)},
        choices={"primary": _primary(arguments), **{group: name for group, name in chosen.items() if name}},
        has_own_schedule="schedule" in values and chosen.get("schedule", "in no group") is not None,
    )
    if not arguments.flags.multirun:
        return written
    swept = [key_of(one) for one in arguments.overrides if parsed(one).is_sweep_override()]
    varied = {key_of(one): one.partition("=")[2].strip("'") for one in overrides if key_of(one) in swept}
    return replace(written, subfolder=str(hydra.sweep.subdir), varied=varied)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} '{name}'. Choose one of: {', '.join(error.options)}. Add yours with --config-dir."
    unknown = re.match(r"Could not override '([^']+)'", str(error))
    if unknown and unknown[1] in GROUPS:
        return f"The primary config does not list the group {unknown[1]}. Write +{unknown[1]}=NAME to add it."
    if unknown:
        return no_such_setting(unknown[1])
    reason = " ".join(str(error).split())[:300] if hasattr(error, "problem_mark") else first_line(error)
    return f"The settings cannot be read: {reason.rstrip('.')}. Write key=value, and lists as [a,b]."
