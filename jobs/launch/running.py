"""Run a command once, or for each job of a sweep, or only show its settings."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actors.runtime.draining import NodeDrained
from jobs.config.arguments import Arguments, key_of, read_arguments
from jobs.config.composing import compose, hydras_own_text
from jobs.config.loading import Invocation, invocation_of
from jobs.config.saving import shown_settings
from jobs.config.values import Values, input_paths
from jobs.folders.ownership import owned
from jobs.folders.paths import lasting_path
from jobs.folders.privacy import as_private_as
from jobs.inputs.commits import commits_for
from jobs.inputs.finding import found_inputs
from jobs.migrations.caches import close_caches
from jobs.migrations.cards import seal_cards
from jobs.reporting.console import say, warn
from jobs.reporting.outcome import report_success
from jobs.reporting.sweep import Finished, show_sweep
from pipeline.errors import UserError
from pipeline.hub import resolving_with


def invocations_of(command: str, arguments: Arguments) -> list[Invocation]:
    """Read every job of a sweep, so that a mistake in the last is found before the first one runs."""
    found: list[Invocation] = []
    compose(arguments, lambda written: found.append(invocation_of(command, written)))
    return found


def read_invocation(command: str, arguments: Sequence[str], from_python: Values | None = None) -> Invocation:
    return invocations_of(command, read_arguments(arguments, from_python))[0]


def carry_out(command: str, arguments: Arguments) -> None:
    flags = arguments.flags
    if flags.hydra_help or flags.shell_completion:
        print(hydras_own_text(arguments), end="")
    elif flags.cfg or flags.info:
        for invocation in invocations_of(command, arguments):  # which also notes the secrets, for Hydra's text
            if flags.cfg in ("job", "all"):
                print(shown_settings(invocation.settings, flags.package), end="")
        if flags.cfg != "job":
            print(hydras_own_text(arguments), end="")
    elif any(key_of(override) in ("hydra/launcher", "hydra/sweeper") for override in arguments.overrides):
        compose(arguments, lambda written: _run(command, invocation_of(command, written)))  # where the plugin says
    elif flags.multirun:
        _sweep(command, invocations_of(command, arguments))
    else:
        _run(command, *invocations_of(command, arguments))


def _run(command: str, invocation: Invocation) -> Any:
    """Run the command, and start it again if one of its nodes is drained. Every command resumes."""
    while True:
        try:
            return _run_once(command, invocation)
        except NodeDrained:
            invocation = invocation_of(command, invocation.written)


def _run_once(command: str, invocation: Invocation) -> Any:
    for warning in invocation.warnings:
        warn(warning)
    folder = invocation.folder
    settings = invocation.settings
    inputs = input_paths(settings)
    close_caches([lasting_path(cache) for cache in (settings.data.cache_dir, settings.cache.dir) if cache])
    with owned(folder, command, inputs), as_private_as(inputs, folder), resolving_with(commits_for(command, folder)):
        seal_cards(folder)
        with found_inputs(settings, folder, is_handed_out=command == "export") as found:
            summary = importlib.import_module(f"jobs.{command}").run(replace(invocation, settings=found))
    report_success(folder, summary)
    return summary


def _sweep(command: str, invocations: list[Invocation]) -> None:
    """Let every job run, as Hydra does, and then raise the first one's error."""
    finished = []
    errors = []
    try:
        for number, invocation in enumerate(invocations):
            varied = invocation.written.varied
            say(f"\nJob {number}: {' '.join(f'{key}={value}' for key, value in varied.items())}")
            summary = None
            try:
                summary = _run(command, invocation)
            except (UserError, OSError) as error:
                warn(f"The job in {invocation.folder} failed. {error}")
                errors.append(error)
            finished.append(Finished(invocation.folder, varied, summary))
    finally:
        if finished:
            show_sweep(finished)
    if errors:
        raise errors[0]
