"""From what the user wrote, and what its folder has saved, to a command's settings."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from jobs.config.merging import Written, merge
from jobs.config.saving import read_saved, saved_file
from jobs.config.schema import LONGEST_TAG, Settings
from jobs.config.secrets import masked, refuse_masks, scrubbed, without_text
from jobs.config.validation import validate
from jobs.config.values import GROUPS, Values, default_values, flatten, is_among, is_setting
from jobs.folders.outputs import has_begun
from jobs.folders.paths import lasting_path
from jobs.migrations.settings import without_earlier_defaults
from pipeline.errors import UserError, require
from pipeline.files import digest, require_folder
from pipeline.training.checkpoint import Checkpoints

WRITTEN_TO = ("output_dir", "data.cache_dir", "cache.dir")
USE_A_SERVER = ("regenerate", "build", "plan")
STORED_AS_GIVEN = ("data.columns", "drafter.rope_parameters")  # in reasons for skipping, and in a drafter's config


@dataclass(frozen=True)
class Invocation:
    """One command for one folder. A sweep has several."""

    settings: Settings
    folder: Path
    written: Written
    given: set[str]  # the keys that are saved or written, which a plan leaves alone
    warnings: list[str]


def invocation_of(command: str, written: Written) -> Invocation:
    defaults = default_values(command)
    values, warnings = merge(defaults, {}, written)
    written = replace(written, varied={key: scrubbed(value) for key, value in written.varied.items()})
    settings = _checked(values, written)
    folder = lasting_path(settings.output_dir or f"outputs/{command}") / written.subfolder
    saved: Values = {}
    if file := _file_to_resume_from(command, folder, written):
        without_it = settings
        try:
            saved = without_earlier_defaults(read_saved(file))
            settings = _checked(merge(defaults, saved, written)[0], written)
        except UserError as error:
            raise UserError(f"{error} The settings that were not given come from {file}.") from error
        if settings != without_it and "output_dir" not in written.typed:
            warnings.append(f"{folder} holds a run, so the settings that were not given come from {file}.")
    if settings.target.url and command not in USE_A_SERVER:
        settings = replace(settings, target=replace(settings.target, url=None, served_name=None))
        if "target.url" in written.typed:
            warnings.append(f"{command} does not use target.url. That server only answers for regenerate and build.")
    if written.subfolder:
        settings = _in_one_group(settings, folder.parent, written.varied)
    return Invocation(settings, folder, written, {*written.keys, *dict(flatten(saved))}, warnings)


def _file_to_resume_from(command: str, folder: Path, written: Written) -> Path | None:
    """Find the saved settings, unless the run got nowhere and the user describes a new one."""
    if command not in ("train", "build"):
        return None
    named = {key.split(".")[0] for key in (*written.typed, *written.choices)}
    names_only_the_folder = "output_dir" in named and not named & {"target", "data", "experiment"}
    got_somewhere = Checkpoints(folder / "checkpoints").steps() if command == "train" else has_begun(folder)
    return saved_file(folder, command) if names_only_the_folder or got_somewhere else None


def _checked(values: Values, written: Written) -> Settings:
    refuse_masks(values, written.typed)
    for key, value in flatten(values):
        if key in WRITTEN_TO:
            require_folder(key, str(value))
        if is_among(key, STORED_AS_GIVEN):
            require(masked({key: value}) == {key: value}, f"{key} holds a secret, and would be saved. Take it out.")
    return validate(values)


def _in_one_group(settings: Settings, sweep_folder: Path, varied: dict[str, str]) -> Settings:
    wandb = settings.wandb
    group = (
        wandb.group or os.environ.get("WANDB_RUN_GROUP") or f"{sweep_folder.name[:100]}-{digest(str(sweep_folder))[:6]}"
    )
    # Text for the chat template is a part of every prompt, so it is no tag, even if it comes by a variable.
    options = settings.data.template_options
    texts = [key for key, value in flatten(options, "data.template_options.") if without_text(value) != value]
    tags = list(wandb.tags or filter(None, os.environ.get("WANDB_TAGS", "").split(",")))
    for key, value in varied.items():
        is_variable = not is_setting(key) and key not in GROUPS
        may_be_text = any(is_variable or is_among(text, [key]) for text in texts)
        tags.append(f"{key}={without_text(value) if may_be_text else value}"[:LONGEST_TAG])
    return replace(settings, wandb=replace(wandb, group=group, tags=list(dict.fromkeys(tags))))
