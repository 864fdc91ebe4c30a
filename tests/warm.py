"""Share actors' processes between the jobs that tests run. Starting one takes far longer than a tiny job does.

They are real Ray actors of the real classes. Each job gets a new instance, and a new process group, in an old process.
"""

import re
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import psutil
import ray
from ray.exceptions import RayError

from actors.evaluator import Evaluator
from actors.runtime import actor
from actors.target_worker import TargetWorker
from actors.trainer import Trainer

SHARED = (Trainer, TargetWorker, Evaluator)
BUSY_SECONDS = 3


def forget(instance):
    import torch.distributed

    running = [child for child in psutil.Process().children() if re.search("sglang::|VLLM::", "".join(child.cmdline()))]
    assert not running, "an engine that was not closed has to end with its actor"
    capturing = [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
    assert not (capturing and "_capturing" in vars(instance)), "and so does a capture, which may yet start an engine"
    vars(instance).clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if "deepspeed" in sys.modules:
        sys.modules["deepspeed.comm.comm"].cdb = None
        sys.modules["deepspeed.utils.groups"]._WORLD_GROUP = None


@contextmanager
def shared_processes():
    idle = defaultdict(list)
    kinds = {}
    start_cold = actor.start_process

    def start(placement, kind, arguments, named):
        if kind not in SHARED or placement.hardware.device != "cpu":
            return start_cold(placement, kind, arguments, named)
        if idle[kind]:
            handle = idle[kind].pop()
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
            ray.get(handle.__ray_call__.remote(forget), timeout=BUSY_SECONDS)
        except (KeyError, RayError):
            ray.kill(handle)
        else:
            idle[kind].append(handle)

    with mock.patch.multiple(actor, start_process=start, end_process=end):
        yield
