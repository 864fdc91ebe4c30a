"""Which actors a job has, and what each of them takes."""

import math
from dataclasses import dataclass

from actors.runtime.nodes import nodes_at_hand
from actors.runtime.resources import ResourceRequest
from jobs.config.schema import ClusterSettings, Settings
from pipeline.errors import require

HALF_A_GPU = 0.5


@dataclass(frozen=True)
class Layout:
    device: str
    dtype: str
    capturers: ResourceRequest
    trainers: ResourceRequest
    evaluators: ResourceRequest
    window: int  # micro-batches in flight
    most_gpus: int | None  # that the user allows the job

    @property
    def requests(self) -> list[ResourceRequest]:
        return [self.capturers, self.trainers, self.evaluators]

    @property
    def shares_gpu(self) -> bool:
        return self.capturers.gpus == HALF_A_GPU

    @property
    def gpus(self) -> int:
        return math.ceil(sum(request.count * request.gpus for request in self.requests))


def resolve_layout(settings: Settings, gpus: int, trains: bool = False, scores: bool = False) -> Layout:
    """`gpus` are those at hand. A job that does not train has capturers only."""
    cluster = settings.cluster
    ways = settings.target.tensor_parallel
    is_one_of_each = cluster.trainers == cluster.capturers == ways == 1
    require(
        is_one_of_each or not cluster.share_gpu,
        "cluster.share_gpu puts one trainer and one engine on one GPU. Set it to false for more of either.",
    )
    on_gpus = uses_gpus(cluster, gpus)
    shares_gpu = is_one_of_each and gpus == 1 if cluster.share_gpu is None else cluster.share_gpu
    each = 0 if not on_gpus else HALF_A_GPU if trains and shares_gpu else 1
    evaluators = cluster.evaluator_gpus if scores else 0
    return Layout(
        device="cuda" if on_gpus else "cpu",
        dtype=_dtype(cluster, on_gpus),
        capturers=ResourceRequest("capturers", cluster.capturers, each * ways, cluster.capturer_resource),
        trainers=ResourceRequest("trainers", cluster.trainers if trains else 0, each, cluster.trainer_resource),
        evaluators=ResourceRequest("evaluators", evaluators, int(on_gpus), cluster.trainer_resource),
        window=cluster.window or 2 * (cluster.trainers + cluster.capturers),  # one in hand for each, and one waiting
        most_gpus=settings.plan.gpus,
    )


def uses_gpus(cluster: ClusterSettings, gpus: int) -> bool:
    return cluster.device == "cuda" or (cluster.device == "auto" and gpus > 0)


def one_of_each(cluster: ClusterSettings, gpus_each: int) -> list[ResourceRequest]:
    """Return the least that a job asks for, which decides the nodes that are open to it."""
    resources = {"capturers": cluster.capturer_resource, "trainers": cluster.trainer_resource}
    return [ResourceRequest(role, 1, gpus_each, resource) for role, resource in resources.items()]


def processors_have_bf16(cluster: ClusterSettings) -> bool:
    with nodes_at_hand(cluster.address, local_gpus=0) as nodes:
        return nodes.open_to(*one_of_each(cluster, gpus_each=0)).have_bf16()


def _dtype(cluster: ClusterSettings, on_gpus: bool) -> str:
    if cluster.dtype not in (None, "auto"):
        return str(cluster.dtype)
    return "bfloat16" if on_gpus or (cluster.dtype == "auto" and processors_have_bf16(cluster)) else "float32"
