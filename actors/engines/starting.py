"""What serving engines share as they start: the check of their version, and the cause of a failure."""

import importlib.metadata
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from actors.runtime.logs import Log
from pipeline.errors import StartFailed, first_line, require


def check_version(name: str, distributions: tuple[str, ...], tested: str) -> None:
    """Refuse an engine that is absent or untested. The first of `distributions` is its makers' own."""
    versions = [found.version for one in distributions for found in importlib.metadata.distributions(name=one)]
    require(
        versions,
        f"{name} is not installed. Run pip install {distributions[0]}=={tested}, or set target.engine=transformers.",
    )
    switch = f"BLOCKDRAFT_ALLOW_UNTESTED_{name.upper()}"
    require(
        versions[0].partition("+")[0] == tested or os.environ.get(switch),
        f"{name} {versions[0]} is installed, and blockdraft is tested with {tested} only. "
        f"Install that version, or set {switch}=1 to try this one.",
    )


@contextmanager
def starting(name: str, log: Log) -> Iterator[None]:
    """Turn whatever an engine raises as it starts into one message, and end the processes that it leaves."""
    offset = log.size()
    try:
        yield
    except Exception as error:  # whatever the engine, its kernels or the target's code raise
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        if isinstance(error, ChildProcessError | RuntimeError):
            cause = log.first_cause(offset) or cause
        traceback.print_exc()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        raise StartFailed(
            f"{name} could not start ({cause}). Check target.options and target.tensor_parallel. "
            f"The rest of its output is in {log.file}."
        ) from error
    finally:
        log.hide_secrets()
