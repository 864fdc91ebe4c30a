"""Where a drafter comes from, by its own folder and by its run's."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jobs.config.saving import read_saved, saved_file
from jobs.config.secrets import masked, scrubbed
from jobs.config.values import Values
from jobs.folders.outputs import RUN_ID
from jobs.migrations.cards import with_card
from jobs.reporting.card import CARD
from jobs.reporting.console import say, warn
from pipeline.errors import UserError
from pipeline.files import object_in
from pipeline.hub import ModelFiles
from pipeline.serving.dialects import FORMAT_KEY
from pipeline.serving.origin import KEYS, PRIVATE_OPTIONS, Origin


def origin_of(files: ModelFiles) -> Origin:
    folder = files.fetch(files.matching("config.json"))
    stored = object_in((folder / "config.json").read_bytes())
    values = {name: stored[key] for key, name in KEYS.items() if stored.get(key) is not None}
    match stored:
        case {"speculators_config": {"verifier": {"name_or_path": str(path)}}}:
            values.setdefault("target", path)
    try:
        origin = TypeAdapter(Origin).validate_python(values).public()
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise UserError(f"{folder}/config.json has a damaged blockdraft_{key}. Copy or export it again.") from error
    if FORMAT_KEY in stored and origin.target_fingerprint is None:  # an earlier release's
        origin = with_card(origin, files.fetch(files.matching(CARD)))
        if folder.name == "draft" and (run := run_id(folder.parent)):
            origin = with_stored_options(
                replace(origin, run=run), saved_values(folder.parent, "data", "template_options")
            )
    with suppress(OSError):  # the file is absent, or another user's
        private = object_in((folder / PRIVATE_OPTIONS).read_bytes())
        origin = with_options(origin, {name: private[name] for name in origin.withheld_options if name in private})
    return origin


def run_id(run: Path) -> str | None:
    return (run / RUN_ID).read_text(errors="replace") if (run / RUN_ID).is_file() else None


def saved_values(run: Path | None, *key: str) -> Values:
    """Return a section of the settings that a run has saved."""
    values: Values = {}
    with suppress(PermissionError):  # it is another user's private run
        if run and (file := saved_file(run, "train")):
            values = read_saved(file)
    for name in key:
        values = values.get(name) or {}
    return values


def with_options(origin: Origin, options: Values) -> Origin:
    """Add these template options. Of one that holds a secret, only the name is kept."""
    plain = {name: value for name, value in options.items() if not _holds_secret(name, value)}
    withheld = {*origin.withheld_options, *options} - plain.keys()
    return replace(origin, template_options=origin.template_options | plain, withheld_options=sorted(withheld))


def with_stored_options(origin: Origin, options: Values) -> Origin:
    """Add template options from saved settings, where a mask or a variable's name stands for each secret."""
    hidden = [name for name, value in options.items() if re.search(r"\*\*\*|\$\{", str(value))]
    plain = {name: value for name, value in options.items() if name not in hidden}
    return with_options(replace(origin, withheld_options=hidden), plain)


def trained_options(origin: Origin, given: Values) -> Values:
    """Return the template options that the drafter was trained with, under those that are given."""
    if taken := sorted(origin.template_options.keys() - given.keys()):
        say(f"From the drafter's training, data.template_options takes {', '.join(taken)}.")
    for name in sorted(set(origin.withheld_options) - given.keys()):
        warn(f"The drafter was trained with data.template_options.{name}, and does not store its value. Set it again.")
    return origin.template_options | given


def _holds_secret(name: str, value: Any) -> bool:
    setting = {"data": {"template_options": {name: value}}}
    text = json.dumps(value, ensure_ascii=False)
    return masked(setting) != setting or scrubbed(text) != text
