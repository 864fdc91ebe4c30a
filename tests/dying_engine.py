"""Kill a serving engine's own process in the middle of a job, with the default cluster.timeout."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import psutil
from torch.testing import assert_close

from jobs.cluster import places
from tests import runs

NOTICED_SECONDS = 30
STEPS = "train.steps=12"


def processes_named(title):
    found = []
    for child in runs.descendants(psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            found += [child] if "".join(child.cmdline()).startswith(title) else []
    return found


def assert_survives_its_engine(name, title, folder, data, *overrides):
    """The engine is stopped before it is killed, so that a capture is certain to be waiting for it."""
    broken = folder / "broken"
    warnings = []

    def kill():
        runs.wait_until(lambda: runs.steps_logged(broken) >= 2 or warnings, 600)
        (victim,) = processes_named(title)
        victim.suspend()
        time.sleep(2)
        assert runs.steps_logged(broken) < 12
        victim.kill()
        killed = time.monotonic()
        runs.wait_until(lambda: warnings, NOTICED_SECONDS)  # which comes as the new actor is started
        noticed = time.monotonic() - killed
        runs.wait_until(lambda: runs.actors_of(psutil.Process(), "TargetWorker.check_capture"), pause=0.1)
        begun = time.monotonic() - killed
        return f"The cause came {noticed:.1f} s after the kill, and a new {name} began to start at {begun:.1f} s."

    with ThreadPoolExecutor(1) as thread, mock.patch.object(places, "warn", warnings.append):
        killing = thread.submit(kill)
        try:
            runs.job("train", broken, data, STEPS, "cluster.max_restarts=1", *overrides)
        finally:
            warnings.append("the job has ended")
        print(killing.result())
    assert len(warnings) == 2
    assert f"a process of {name} was killed by SIGKILL" in warnings[0]
    assert "capturer-0.log" in warnings[0]
    in_transformers = [one for one in overrides if not one.startswith(("target.engine", "target.options"))]
    unbroken = runs.job("train", folder / "unbroken", data, STEPS, *in_transformers)
    figures = ("step", "tokens", "loss", "gradient_norm")
    assert_close(runs.metrics(broken, *figures), runs.metrics(unbroken, *figures), atol=1e-4, rtol=1e-4)
