"""`blockdraft COMMAND key=value...`, which is the same as `python -m jobs.COMMAND key=value...`."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from jobs.console import complain
from jobs.quiet import quieten
from pipeline.errors import UserError

COMMANDS = {
    "train": "train a drafter, export it and measure it",
    "eval": "measure a drafter by real speculative decoding",
    "prepare": "tokenise data, and show what training would use",
    "regenerate": "have the target answer prompts",
    "export": "turn a checkpoint into a servable folder",
    "bench": "time the training step against a dense baseline",
}
USAGE = "\n".join(
    [
        "Usage: blockdraft COMMAND key=value...\n",
        *(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()),
        "\nFor example: blockdraft train target.path=my-model data.path=chats.jsonl",
        "Add --help to a command to see every setting and its value.",
    ]
)


def run(command: str, arguments: Sequence[str]) -> None:
    """Runs the command in this process. A user's mistake is raised as UserError."""
    quieten()
    from jobs.overrides import read_settings

    settings = read_settings([argument for argument in arguments if argument not in ("-h", "--help")])
    if "-h" in arguments or "--help" in arguments:
        from dataclasses import asdict

        from jobs.overrides import flatten

        print(f"blockdraft {command}: {COMMANDS[command]}\n")
        print("\n".join(f"  {key}={'null' if value is None else value}" for key, value in flatten(asdict(settings))))
        return
    importlib.import_module(f"jobs.{command}").run(settings)


def main(command: str | None = None) -> None:
    arguments = sys.argv[1:]
    if command is None:
        if not arguments or arguments[0] in ("-h", "--help"):
            print(USAGE)
            return
        command, *arguments = arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the data's text may not fit the terminal's encoding
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command '{command}'. Choose one of {', '.join(COMMANDS)}.")
        run(command, arguments)
    except (UserError, OSError) as error:
        if os.environ.get("BLOCKDRAFT_TRACEBACK"):
            raise
        complain(
            f"{error}" if isinstance(error, UserError) else f"{error}. Check the path, its permissions and the disk."
        )
        sys.exit(1)
    except KeyboardInterrupt:
        complain("Stopped.")
        sys.exit(130)
