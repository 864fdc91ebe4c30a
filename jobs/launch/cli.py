"""`blockdraft COMMAND key=value...`, which is the same as `python -m jobs.COMMAND key=value...`."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import blockdraft
from jobs.launch.commands import COMMANDS
from jobs.launch.quiet import quieten
from jobs.reporting.console import complain, say, warn
from jobs.reporting.outcome import report_failure, report_success
from jobs.reporting.sweep import Finished, show_sweep
from pipeline.errors import UserError, require

if TYPE_CHECKING:
    from jobs.config.loading import Job

HELP = ("-h", "--help")
STOPPED = 130
USAGE = "\n".join(
    [
        "Usage: blockdraft COMMAND key=value...\n",
        *(f"  {name:<12}{command.purpose}" for name, command in COMMANDS.items()),
        "\nFor example: blockdraft build target.path=my-model data.path=prompts.jsonl",
        "Add --help to a command to see its settings.",
    ]
)
HYDRAS_FLAGS = """
Hydra's flags, of which --hydra-help lists more:
  --config-dir FOLDER    Look for groups and recipes there too, such as FOLDER/experiment/mine.yaml
  --cfg job              Print the settings, and do not run
  -m                     Run a job for each value of key=a,b, in a folder of its own under output_dir"""


def main(command: str | None = None, arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--version" in arguments:
        print(f"blockdraft {blockdraft.__version__}")
        return
    if command is None:
        if not arguments or arguments[0] in HELP:
            print(USAGE)
            return
        command, *arguments = arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the data's text may not fit the terminal's encoding
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(command, arguments)
    except UserError as error:
        if os.environ.get("BLOCKDRAFT_TRACEBACK"):
            raise
        report_failure(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        complain("Stopped.")
        sys.exit(STOPPED)


def run(command: str, arguments: Sequence[str]) -> None:
    """Run the command in this process. A user's mistake is raised as UserError."""
    require(command in COMMANDS, f"There is no command '{command}'. Choose one of {', '.join(COMMANDS)}.")
    quieten()
    # These bring torch and Ray, which take seconds that the usage does not need.
    from jobs.config.loading import for_each_job, read_job
    from jobs.config.reference import help_text

    swept: list[Finished] = []
    try:
        if any(argument in HELP for argument in arguments):
            job = read_job(command, [argument for argument in arguments if argument not in HELP])
            say(f"blockdraft {command}: {COMMANDS[command].purpose}\n")
            say(help_text(job.settings, ("output_dir", *COMMANDS[command].keys)) + "\n" + HYDRAS_FLAGS)
        else:
            for_each_job(command, arguments, lambda job: _run_job(command, job, swept))
    except OSError as error:
        raise UserError(f"{error}. Check the path, its permissions and the disk.") from error
    finally:
        if swept:
            show_sweep(swept)


def _run_job(command: str, job: "Job", swept: list[Finished]) -> None:
    from jobs.config.values import input_paths
    from jobs.folders.ownership import owned
    from jobs.inputs.commits import commits_for
    from pipeline.hub import resolving_with

    if job.label:
        say(f"\n{job.label}")
    for warning in job.warnings:
        warn(warning)
    given = [job.given] if COMMANDS[command].plans else []
    summary = None
    try:
        with owned(job.folder, command, input_paths(job.settings)), resolving_with(commits_for(command, job.folder)):
            summary = importlib.import_module(f"jobs.{command}").run(job.settings, job.folder, *given)
    except UserError as error:
        if job.label:  # the sweep goes on, and ends with its first error
            warn(f"The job in {job.folder} failed. {error}")
        raise
    finally:
        if job.label:
            swept.append(Finished(job.folder, job.varied, summary))
    report_success(job.folder, summary)
