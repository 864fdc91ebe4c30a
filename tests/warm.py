"""Share actors' processes between the jobs that tests run. Starting one takes far longer than a tiny job does.

They are real Ray actors of the real classes. Each job gets a new instance, and a new process group, in an old process.
"""

import re
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from unittest import mock

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayActorError

from actors.evaluator import Evaluator
from actors.runtime import actor
from actors.target_worker import TargetWorker
from actors.trainer import Trainer

SHARED = (Trainer, TargetWorker, Evaluator)
BUSY_SECONDS = 3
leaks = []  # which fail the test that caused them


def engine_processes(actor):
    """Those that live. A child that has been killed lingers as a zombie."""
    found = []
    for child in actor.children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if re.search("sglang::|VLLM::", "".join(child.cmdline())) else []
    return found


def forget(instance):
    """Return what the instance has left running, if anything. Its process is then not fit for another."""
    import torch.distributed

    if engine_processes(psutil.Process()):
        return "an engine"
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
    if threads and "_capturing" in vars(instance):
        return "a capture"
    vars(instance).clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if "deepspeed" in sys.modules:
        sys.modules["deepspeed.comm.comm"].cdb = None
        sys.modules["deepspeed.utils.groups"]._WORLD_GROUP = None
    return None


@contextmanager
def shared_processes():
    idle = defaultdict(list)
    kinds = {}
    start_cold = actor.start_process
    plain_send = actor.Actor.send
    closed = set()

    def start(placement, kind, arguments, named):
        if kind not in SHARED or placement.hardware.device != "cpu":
            return start_cold(placement, kind, arguments, named)
        if idle[kind]:
            handle = idle[kind].pop()
            closed.discard(handle)
            handle.__ray_call__.remote(lambda instance: instance.__init__(*arguments, **named))
        else:
            # Outside the job's placement group, which takes its actors with it.
            with mock.patch.object(actor, "PlacementGroupSchedulingStrategy", lambda *_: "DEFAULT"):
                handle = start_cold(placement, kind, arguments, named)
        kinds[handle] = kind
        return handle

    def end(handle):
        try:
            kind = kinds.pop(handle)
            left = ray.get(handle.__ray_call__.remote(forget), timeout=BUSY_SECONDS)
        except (KeyError, RayActorError, GetTimeoutError):  # it is not shared, is dead, or is busy
            ray.kill(handle)
            return
        if left is None:
            idle[kind].append(handle)
            return
        ray.kill(handle)
        if handle in closed:  # a busy one is not closed, and its engine ends with it
            leaks.append(f"a {kind.__name__} that was closed left {left} running")

    def send(self, method, arguments, named):
        if method == "close":
            closed.add(self._handle)
        return plain_send(self, method, arguments, named)

    with mock.patch.multiple(actor, start_process=start, end_process=end), mock.patch.object(actor.Actor, "send", send):
        yield
