"""The nodes that a job may run on, and how to ask them something without taking a place there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import ray
from ray._private.utils import estimate_available_memory, resolve_object_store_memory
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.runtime.actor import import_variables
from actors.runtime.capacity import autoscaled_nodes, present_nodes
from actors.runtime.cluster import cluster_address, connected
from actors.runtime.object_store import STORE
from actors.runtime.processor import cores, has_bf16
from actors.runtime.resources import ResourceRequest, Resources, fits
from pipeline.errors import UserError, in_one_line

ANSWER_SECONDS = 300  # a node may first have to fetch the job's environment
R = TypeVar("R")


@dataclass(frozen=True)
class Nodes:
    present: dict[str, Resources]  # by their ids
    possible: list[Resources] = field(default_factory=list)  # the cluster at its largest, if it has an autoscaler
    is_private: bool = True

    def open_to(self, *requests: ResourceRequest) -> "Nodes":
        """Keep the nodes on which Ray may place an actor of any of these roles."""

        def is_open(node: Resources) -> bool:
            return any(fits([request.bundle()], [node]) for request in requests if request.count)

        present = {name: node for name, node in self.present.items() if is_open(node)}
        return Nodes(present, list(filter(is_open, self.possible)), self.is_private)

    def ask(self, question: Callable[[], R]) -> list[R]:
        """Call the function on each node that is present. It sees all the node's GPUs, though they may be busy."""
        if self.is_private:
            return [question()] if self.present else []
        variables = {**import_variables(), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        task = ray.remote(num_cpus=0, runtime_env={"env_vars": variables})(lambda: question())
        calls = {
            name: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(name, soft=False)).remote()
            for name in self.present
        }
        answers = []
        for name, call in calls.items():
            try:
                answers.append(ray.get(call, timeout=ANSWER_SECONDS))
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if isinstance(cause, UserError):
                    raise cause from None
                left = present_nodes().keys() & calls.keys()
                if name in left or not left:  # Ray lists a node for some seconds after it is lost
                    raise UserError(
                        f"A node of the cluster could not be asked about itself ({in_one_line(cause)}). "
                        "Check that every node has blockdraft installed, and run the same command again."
                    ) from error
        return answers

    def have_bf16(self) -> bool:
        """Say whether every node's processor has bf16. Without a node to ask, the answer is no."""
        return bool(self.present) and all(self.ask(has_bf16))


@contextmanager
def nodes_at_hand(configured_address: str | None, local_gpus: int) -> Iterator[Nodes]:
    """Yield the nodes of the user's cluster, or else this machine, for which no private cluster is started."""
    if cluster_address(configured_address) is None:
        store = resolve_object_store_memory(estimate_available_memory())
        yield Nodes({"this machine": {"CPU": cores(), "GPU": local_gpus, STORE: store}})
        return
    with connected(configured_address):
        yield Nodes(present_nodes(), autoscaled_nodes(), is_private=False)
