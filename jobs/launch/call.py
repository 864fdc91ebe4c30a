"""The child's side of a call to a function of `blockdraft`."""

import json
import os
import signal
import sys
import threading

from jobs.launch.cli import main


def answer_call() -> None:
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    flags = [f"--config-dir={request['config_dir']}"] if request["config_dir"] else []
    main(request["command"], flags, request["settings"])


def _stop_with_the_caller() -> None:
    """Wait for the pipe to close, as it does when the caller dies. Then stop, with a checkpoint."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    os.kill(os.getpid(), signal.SIGTERM)
