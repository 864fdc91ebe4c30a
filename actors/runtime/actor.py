"""A Ray actor whose calls mypy can check: `actor.call(Trainer.apply, ...)`."""

import os
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import blockdraft
from actors.runtime.hardware import Hardware
from actors.runtime.placement import Placement
from actors.runtime.pulse import Pulse
from pipeline.errors import UserError, first_line, in_one_line

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
Ref = Any  # a reference into Ray's object store


class Actor(Generic[A]):
    def __init__(
        self, placement: Placement, kind: Callable[Concatenate[Hardware, P], A], *arguments: P.args, **named: P.kwargs
    ) -> None:
        self.node = placement.node
        self.log = placement.hardware.log
        self.pulse = Pulse(f"blockdraft/{uuid.uuid4().hex}")
        self._log_start = self.log.size()
        hardware = replace(placement.hardware, pulse=self.pulse)
        self._handle = start_process(placement, kind, (hardware, *arguments), named)
        self._storing_methods: dict[str, Any] = {}

    def call(self, method: Callable[Concatenate[A, P], R], *arguments: P.args, **named: P.kwargs) -> Future[R]:
        """Return a future, which Ray completes by itself. Polling every call would cost far more."""
        return self.send(method.__name__, arguments, named).future()

    def send(self, method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Ref:
        """Call a method by name, without type checks. A pool checks its calls when they are submitted."""
        return getattr(self._handle, method).remote(*arguments, **named)

    def send_storing(self, method: str) -> tuple[Ref, Ref]:
        """Call a method that has two results, so that one can be fetched without the other."""
        if method not in self._storing_methods:
            self._storing_methods[method] = getattr(self._handle, method).options(num_returns=2)
        return self._storing_methods[method].remote()

    def cause_of(self, error: RayError) -> str:
        """Say in one line why a call failed, and leave the whole error in the actor's log."""
        if isinstance(error, RayTaskError):
            if not isinstance(error.cause, UserError):
                self.log.add(str(error))
            return in_one_line(error.cause)
        logged = None if isinstance(error, OutOfMemoryError) else self.log.first_cause(self._log_start)
        if logged is not None:
            return self.pulse.last_words() or f"its process ended, and had logged {logged}"
        return self.pulse.last_words() or f"{type(error).__name__}: {first_line(error).rstrip('.')}"

    def end(self) -> None:
        end_process(self._handle)
        self.pulse.forget()


def import_variables() -> dict[str, str]:
    """Return the environment in which a worker finds our packages, though the user's project has one of their names."""
    is_hidden = any(blockdraft._hides_our_packages(entry) for entry in (os.getcwd(), *sys.path))
    return {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "blockdraft._set_up_worker"} if is_hidden else {}


def start_process(placement: Placement, kind: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    variables = {
        "OMP_NUM_THREADS": str(placement.hardware.threads),
        "DS_ACCELERATOR": placement.hardware.device,
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",  # or every actor of a node would take its first GPU
        # Actors that share cores must not spin while they wait, and large buffers should stay mapped.
        "GOMP_SPINCOUNT": "3000",
        "MALLOC_MMAP_THRESHOLD_": str(2**29),
        "MALLOC_TRIM_THRESHOLD_": str(2**30),
        **import_variables(),
    }
    remote = ray.remote(
        num_cpus=0,
        enable_task_events=False,  # or every call of every micro-batch is reported to the GCS
        num_gpus=placement.gpus,
        scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group, placement.bundle),
        runtime_env={"env_vars": variables},
    )
    return remote(kind).remote(*arguments, **named)


def end_process(handle: Any) -> None:
    ray.kill(handle)
