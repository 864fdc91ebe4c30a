"""From a command line to the settings of each of its jobs, through Hydra."""

import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf

from actors.runtime.environment import environment
from jobs.config.earlier import earlier_values
from jobs.config.flags import CONF, PRIMARY, Arguments, read_arguments
from jobs.config.overrides import key_of
from jobs.config.saving import read_saved, saved_file
from jobs.config.schema import DEFAULT_SCHEDULE, Settings
from jobs.config.secrets import HIDDEN_VALUE, remember_secrets, scrubbed
from jobs.config.sweeps import in_one_group, varied_values
from jobs.config.values import (
    GROUPS,
    Values,
    close_key,
    default_values,
    flatten,
    no_such_setting,
    set_value,
    validate,
    values_of,
    with_values,
)
from jobs.folders.outputs import has_begun
from jobs.folders.paths import lasting_path
from pipeline.errors import UserError, first_line, require
from pipeline.training.checkpoint import Checkpoints

BASE = "blockdraft_defaults"  # the first entry of conf/config.yaml's defaults list
# Left to itself, Hydra would make a folder for each job, with the secrets in it, and take over the logging.
HYDRA_SETTINGS = ("hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")
PLANNING = ("plan", "build")
NOT_GIVEN = "<not given>"
HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")


@dataclass(frozen=True)
class Job:
    settings: Settings
    folder: Path
    label: str | None  # in a sweep: its number and overrides
    warnings: list[str]
    varied: dict[str, str]  # in a sweep: its values of the keys that differ between jobs
    given: frozenset[str]  # for a command that plans: the keys that the user has set, by whatever means


def read_job(command: str, arguments: Sequence[str]) -> Job:
    """Return the first job that the arguments describe."""
    jobs: list[Job] = []
    _run_hydra(command, read_arguments(arguments).for_running(), jobs.append)
    require(jobs, "These flags start no job. Give them without --help.")
    return jobs[0]


def for_each_job(command: str, arguments: Sequence[str], task: Callable[[Job], None]) -> None:
    """Run `task` once, or for each job of a sweep. With --cfg or --info, print what Hydra has to say instead."""
    parsed = read_arguments(arguments)
    if parsed.only_shows:
        with suppress(UserError):
            _run_hydra(command, parsed.for_running(), lambda job: None)  # which notes the secrets among the values
        with redirect_stdout(io.StringIO()) as shown:
            _run_hydra(command, parsed, task)
        remember_secrets(shown.getvalue())
        print(scrubbed(shown.getvalue()), end="")
        return
    uses_plugins = any(key_of(override) in ("hydra/launcher", "hydra/sweeper") for override in parsed.overrides)
    if parsed.sweeping and not uses_plugins:
        _run_hydra(command, parsed, lambda job: None)  # so that a mistake in the last job is found before the first
    _run_hydra(command, parsed, task)


def _run_hydra(command: str, arguments: Arguments, task: Callable[[Job], None]) -> None:
    """Let every job run, as Hydra does, and then raise the first one's error."""
    errors: list[Exception] = []
    driver = os.getpid()

    @hydra.main(config_path=str(CONF), config_name=PRIMARY, version_base="1.3")
    def main(config: DictConfig) -> None:
        try:
            with _hydras_errors():
                job = _job(command, config, arguments)
            task(job)
        except Exception as error:  # Hydra would print the overrides, secrets and all
            if os.getpid() != driver:  # under a launcher plugin
                raise
            errors.append(error)

    with tempfile.TemporaryDirectory() as scratch, environment({"HYDRA_FULL_ERROR": "1"}), _hydras_errors():
        _store_base(_defaults(command))
        overrides = _showing_saved(command, arguments.overrides) if arguments.only_shows else arguments.overrides
        given = {key_of(override) for override in overrides}
        ours = [*HYDRA_SETTINGS, *(f"{key}='{scratch}'" for key in HYDRA_FOLDERS)]
        ours = [override for override in ours if key_of(override) not in given]
        overrides = [*overrides, *(_unset_for_regenerate(given) if command in ("regenerate", *PLANNING) else [])]
        with _command_line([*ours, *overrides, *arguments.flags]):
            main()
    if errors:
        raise errors[0]


def _unset_for_regenerate(given: set[str]) -> list[str]:
    """Let a limit on the command line win over the one that a recipe has for `regenerate`."""
    names = ("max_new_tokens", "batch_size")
    unset = [name for name in names if f"decode.{name}" in given and f"regenerate.{name}" not in given]
    return [f"++regenerate.{name}=null" for name in unset]


@contextmanager
def _hydras_errors() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Hydra passes on whatever YAML, OmegaConf and its parser raise
        raise UserError(_explain_hydra(error)) from error


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Stand in for the process's, which is what Hydra reads."""
    before = sys.argv
    sys.argv = [*before[:1], *arguments]
    try:
        yield
    finally:
        sys.argv = before


def _explain_hydra(error: Exception) -> str:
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


def _defaults(command: str) -> Values:
    values = default_values()
    if command in ("eval", "export"):
        values["target"]["path"] = None
    return values


def _store_base(values: Any) -> None:
    ConfigStore.instance().store(BASE, values, package="_global_")


def _job(command: str, config: DictConfig, arguments: Arguments) -> Job:
    job = HydraConfig.get()
    # As they were typed. Reading them from the config would resolve their interpolations.
    overrides = cast(list[str], OmegaConf.to_container(cast(Any, job.overrides.task)))
    settings, notes = _checked(config)
    chosen_folders = [override for override in arguments.overrides if key_of(override) in HYDRA_FOLDERS]
    hydras_folder = job.sweep.dir if arguments.sweeping else job.run.dir
    folder = lasting_path(settings.output_dir or (hydras_folder if chosen_folders else f"outputs/{command}"))
    label = None
    if arguments.sweeping:
        folder /= str(job.sweep.subdir)
        label = f"Job {job.job.num}: {' '.join(override.lstrip('+') for override in overrides)}"

    file = _file_to_resume_from(command, folder, overrides)
    if file is not None:
        keeps_schedule = job.runtime.choices.get("schedule") == DEFAULT_SCHEDULE
        try:
            with _hydras_errors():
                on_saved = hydra.compose(arguments.config_name, _on_top_of_saved(file, overrides, keeps_schedule))
                given = settings
                settings, notes = _checked(on_saved)
                if settings != given and "output_dir" not in map(key_of, overrides):
                    notes.append(f"{folder} holds a run, so the settings that were not given come from {file}.")
        except UserError as error:
            raise UserError(f"{error} The settings that were not given come from {file}.") from error
        finally:
            _store_base(_defaults(command))
    if command == "train":
        earlier = earlier_values(folder, settings, job.runtime.choices.get("experiment"), set(map(key_of, overrides)))
        settings = with_values(settings, earlier)
    varied = {}
    if arguments.sweeping:
        varied = varied_values(arguments.overrides, overrides)
        settings = in_one_group(settings, folder.parent, varied)
    given_keys = _given_keys(command, arguments.config_name, overrides) if command in PLANNING else frozenset()
    if file is not None and arguments.config_name == PRIMARY:  # the saved settings hold the whole plan
        given_keys = frozenset(key for key, _ in flatten(values_of(settings)))
    return Job(settings, folder, label, notes, varied, given_keys)


def _given_keys(command: str, config_name: str, overrides: list[str]) -> frozenset[str]:
    """Compose again on defaults that are all marked, so that a value which equals its default still counts."""
    marked: Values = {}
    for key, value in flatten(default_values()):
        set_value(marked, key, value if value == {} else NOT_GIVEN)
    _store_base(marked)
    try:
        values: Any = OmegaConf.to_container(hydra.compose(config_name, overrides))
    finally:
        _store_base(_defaults(command))
    keys = {key for key, value in flatten(values) if value not in (NOT_GIVEN, {})}
    if values.get("schedule") == _default_schedule():
        keys = {key for key in keys if not key.startswith("schedule.")}
    return frozenset(keys)


def _default_schedule() -> Any:
    return OmegaConf.to_container(OmegaConf.load(CONF / "schedule" / f"{DEFAULT_SCHEDULE}.yaml"))


def _file_to_resume_from(command: str, folder: Path, overrides: list[str]) -> Path | None:
    """Find the saved settings, unless the run got nowhere and the overrides describe a new one."""
    if command not in ("train", "build"):
        return None
    describes_a_run = any(key_of(override).split(".")[0] in ("target", "data", "experiment") for override in overrides)
    names_the_folder = "output_dir" in map(key_of, overrides)
    got_somewhere = Checkpoints(folder / "checkpoints").steps() if command == "train" else has_begun(folder)
    if (describes_a_run or not names_the_folder) and not got_somewhere:
        return None
    return saved_file(folder, command)


def _on_top_of_saved(file: Path, overrides: list[str], keeps_schedule: bool) -> list[str]:
    """Make the saved settings the defaults, and return the overrides to compose with them."""
    saved = read_saved(file)
    given = {key_of(override) for override in overrides}
    if "train.epochs" in given and isinstance(saved.get("train"), dict):
        saved["train"]["steps"] = None  # or they would win
    if keeps_schedule and "schedule" not in given:
        overrides = ["~schedule", *overrides]
    else:
        del saved["schedule"]
    base = OmegaConf.merge(default_values(), saved)
    _store_base(base)
    # What the run's first command deleted is not there to be deleted again.
    present = [key for key, _ in flatten(saved)]
    return [
        override
        for override in overrides
        if not override.startswith("~schedule.")
        or "schedule" not in saved
        or any(f"{key}.".startswith(f"{key_of(override)}.") for key in present)
    ]


def _showing_saved(command: str, overrides: list[str]) -> list[str]:
    """Let --cfg show what a run would resume with. No job is composed first, so only a literal output_dir counts."""
    folders = [override.partition("=")[2].strip("'\"") for override in overrides if key_of(override) == "output_dir"]
    if not folders and "experiment" not in map(key_of, overrides):
        folders = [f"outputs/{command}"]
    file = _file_to_resume_from(command, lasting_path(folders[-1]), overrides) if folders else None
    if file is None:
        return overrides
    return _on_top_of_saved(file, overrides, keeps_schedule="experiment" not in map(key_of, overrides))


def _checked(config: DictConfig) -> tuple[Settings, list[str]]:
    """Return the settings, and warnings about the user's own variables."""
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    remember_secrets(values)
    for key, value in flatten(values):
        require(
            key == "decode.regex" or not HIDDEN_VALUE.search(str(value)),
            f"{key} holds a secret, which is never saved. Give it again, as {key}=VALUE or {key}='${{oc.env:NAME}}'.",
        )
    sections = [entry.name for entry in fields(Settings)]
    notes = []
    for name in [name for name in values if name not in sections]:
        variable = values.pop(name)
        if not re.search(rf"\$\{{[^}}]*\b{re.escape(str(name))}\b", OmegaConf.to_yaml(config)):
            notes.append(_unused(str(name), variable, sections))
    if "schedule" not in values:  # a primary config of the user's own
        values["schedule"] = _default_schedule()
    return validate(values), notes


def _unused(name: str, value: object, sections: list[str]) -> str:
    """Return a warning about a key at the top that nothing refers to, or refuse one that looks like a mistake."""
    holds_settings = isinstance(value, dict) and (name in GROUPS or value.keys() & set(sections))
    require(not holds_settings, f"The settings of {name} land under '{name}'. Start its file with: # @package _global_")
    keys = [*sections, *dict(flatten(default_values()))]
    close = close_key(name, keys)
    is_misspelt = close is not None and (close.endswith(f".{name}") or abs(len(close) - len(name)) < 2)
    require(not is_misspelt, no_such_setting(name, keys))
    return f"{name} is not a setting, and no setting refers to it."
