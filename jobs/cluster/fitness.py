"""Whether the nodes can run a job, found without taking a place on them."""

import socket
from functools import partial
from pathlib import Path

from actors.engines.registry import ENGINES
from actors.runtime.gpus import check_bf16, check_compiler, visible_gpus
from actors.runtime.nodes import Nodes
from actors.runtime.object_store import STORE, check_held, held_at_least
from actors.runtime.resources import check_fit, described
from jobs.config.schema import ClusterSettings
from jobs.reporting.console import warn
from jobs.resolving.job import Job
from jobs.resolving.layout import Layout, processors_have_bf16
from pipeline.errors import require


def check_allowed(layout: Layout) -> None:
    require(
        layout.most_gpus is None or layout.gpus <= layout.most_gpus,
        f"The job needs {described(layout.requests)}, and plan.gpus holds it to {layout.most_gpus}. "
        "Raise that, or lower cluster.capturers, cluster.trainers or regenerate.engines.",
    )


def check_room(job: Job, nodes: Nodes) -> None:
    """Refuse a job that the nodes could not hold even if they were idle, and an autoscaler added all that it may."""
    layout = job.layout
    usable = check_fit(layout.requests, list(nodes.present.values()), nodes.possible)
    store = max(node.get(STORE, float("inf")) for node in usable)
    if nodes.is_private and job.settings.cluster.store_gb:
        store = job.settings.cluster.store_gb * 1e9
    held = held_at_least(layout.window, [layout.capturers, layout.trainers], usable)
    check_held(held, job.micro_batch_tokens * job.token_bytes, store)


def check_nodes(job: Job, nodes: Nodes, folder: Path) -> None:
    """Refuse a node on which Ray may place an actor that would fail there."""
    layout = job.layout
    target = {"target.path": Path(job.target.path)} if Path(job.target.path).is_dir() else {}
    shared = {"output_dir": folder, **target}
    gpu_dtype = layout.dtype if layout.device == "cuda" else None
    if nodes.is_private:  # whose engine has been checked, and which sees what this process does
        _check_node(gpu_dtype, {})
        return
    nodes.open_to(layout.trainers, layout.evaluators).ask(partial(_check_node, gpu_dtype, shared))
    loads_drafter = job.settings.eval.prompts > 0
    engine = job.settings.target.engine
    nodes.open_to(layout.capturers).ask(partial(_check_node, gpu_dtype, shared if loads_drafter else target, engine))


def _check_node(gpu_dtype: str | None, folders: dict[str, Path], engine: str | None = None) -> None:
    for key, folder in folders.items():
        require(
            folder.is_dir(),
            f"The node {socket.gethostname()} does not see {folder}. Put {key} on storage that all nodes share.",
        )
    if engine is not None:
        ENGINES[engine].check_installation(for_capture=True)
    if gpu_dtype is not None:
        check_bf16(visible_gpus(), gpu_dtype)
        check_compiler()


def warn_of_emulated_bf16(cluster: ClusterSettings, cure: str) -> None:
    if not processors_have_bf16(cluster):
        warn(f"The processor has no bf16 instructions, so bfloat16 is many times slower here than float32. {cure}")
