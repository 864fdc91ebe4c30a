"""`blockdraft COMMAND key=value...`, which is the same as `python -m jobs.COMMAND key=value...`."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import blockdraft
from actors.runtime.interrupts import STOPPED, interruptible, stop_requested
from jobs.config.arguments import read_arguments
from jobs.config.composing import compose
from jobs.config.merging import Written, merge
from jobs.config.reference import help_text
from jobs.config.values import Values, default_values
from jobs.launch.commands import COMMANDS
from jobs.launch.quiet import quieten
from jobs.reporting.console import complain, never_silent, say, warn
from jobs.reporting.outcome import report_failure
from pipeline.errors import UserError, first_line, lost_connection, require

HELP = ("-h", "--help")
USAGE = "\n".join(
    [
        "Usage: blockdraft COMMAND key=value...\n",
        *(f"  {name:<12}{command.purpose}" for name, command in COMMANDS.items()),
        "\nFor example: blockdraft build target.path=my-model data.path=prompts.jsonl",
        "Add --help to a command to see its settings.",
    ]
)
FLAGS = """
Flags, of which --hydra-help lists more:
  --help --all           List every setting
  --config-dir FOLDER    Look for groups and recipes there too, such as FOLDER/experiment/mine.yaml
  --cfg job              Print the settings, and do not run
  -m                     Run a job for each value of key=a,b, in a folder of its own under output_dir"""


def main(command: str | None = None, arguments: Sequence[str] | None = None, from_python: Values | None = None) -> None:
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
    try:
        with interruptible():
            run(command, arguments, from_python)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) or stop_requested.is_set():
            if isinstance(error, UserError):  # such as why the last checkpoint could not be saved
                warn(str(error))
            complain("Stopped.")
            sys.exit(STOPPED)
        if not isinstance(error, UserError) or os.environ.get("BLOCKDRAFT_TRACEBACK"):
            raise
        report_failure(str(error))
        sys.exit(1)


def run(command: str, arguments: Sequence[str], from_python: Values | None = None) -> None:
    """Run the command in this process. A user's mistake is raised as UserError."""
    require(command in COMMANDS, f"There is no command '{command}'. Choose one of {', '.join(COMMANDS)}.")
    quieten()
    try:
        given = read_arguments([argument for argument in arguments if argument != "--all"], from_python)
        if given.flags.help:
            compose(given, lambda written: _show_help(command, written, every_key="--all" in arguments))
            return
        require("--all" not in arguments, "--all goes with --help, where it lists every setting.")
        with nullcontext() if given.flags.cfg else never_silent():  # the settings may be piped into a file
            from jobs.launch.running import carry_out  # which brings torch and Ray, and takes seconds

            carry_out(command, given)
    except UserError:
        raise
    except Exception as error:
        if cause := lost_connection(error):
            raise UserError(
                f"A connection failed ({first_line(cause)}). Check the network and the server, and run the same "
                "command again: it goes on from what it has saved."
            ) from error
        if isinstance(error, OSError):
            raise UserError(f"{error}. Check the path, its permissions and the disk.") from error
        raise


def _show_help(command: str, written: Written, every_key: bool) -> None:
    values, _ = merge(default_values(command), {}, written)
    say(f"blockdraft {command}: {COMMANDS[command].purpose}\n")
    say(help_text(values, ("output_dir", *COMMANDS[command].sections), every_key) + "\n" + FLAGS)
