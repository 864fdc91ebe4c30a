"""What serving engines share as they start: the check of their version, and the cause of a failure."""

import importlib.metadata
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from packaging.version import Version

from actors.runtime.logs import Log
from actors.runtime.pulse import kill_children
from pipeline.errors import StartFailed, in_one_line, require


def check_version(name: str, distributions: tuple[str, ...], tested: str) -> str | None:
    """Refuse an engine that is absent or too old, and return a warning about a newer one.

    The first of `distributions` is its makers' own.
    """
    versions = [found.version for one in distributions for found in importlib.metadata.distributions(name=one)]
    install = f"pip install {distributions[0]}=={tested}"
    require(versions, f"{name} is not installed. Run {install}, or set target.engine=transformers.")
    installed = Version(Version(versions[0]).public)
    found = f"{name} {versions[0]} is installed, and blockdraft is tested with {tested}."
    switch = f"BLOCKDRAFT_ALLOW_UNTESTED_{name.upper()}"
    if os.environ.get(switch) or installed == Version(tested):
        return None
    require(installed > Version(tested), f"{found} Run {install}, or set {switch}=1 to try this older one.")
    return f"{found} Its captures must still pass the start-up check. If it fails you, run {install}."


@contextmanager
def starting(name: str, log: Log) -> Iterator[None]:
    """Turn whatever an engine raises as it starts into one message, and end the processes that it leaves."""
    offset = log.size()
    try:
        yield
    except Exception as error:  # whatever the engine, its kernels or the target's code raise
        cause = in_one_line(error)
        if isinstance(error, ChildProcessError | RuntimeError):
            cause = log.first_cause(offset) or cause
        traceback.print_exc()
        kill_children()
        raise StartFailed(
            f"{name} could not start ({cause}). Check target.options and target.tensor_parallel. "
            f"The rest of its output is in {log.file}."
        ) from error
    finally:
        log.hide_secrets()
