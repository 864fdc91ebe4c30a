"""Reserve room for every actor before any starts, and say at once when the cluster is too small."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.logs import first_cause, log_size, write_output_to
from pipeline.errors import require

SPILL_THRESHOLD = 0.8  # Ray's
TOKEN_CPU = 0.01  # actors ask for almost no CPU, so that a small machine can hold them all


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    dtype: str
    threads: int
    log: Path | None = None  # for all that the actor prints

    def claim(self) -> tuple[torch.device, torch.dtype]:
        """Call inside the actor. Ray has left only the actor's own GPUs visible."""
        if self.log is not None:
            write_output_to(self.log)
        torch.set_num_threads(self.threads)
        return torch.device(self.device), getattr(torch, self.dtype)


@dataclass(frozen=True)
class Need:
    """What the actors of one role ask for."""

    role: str
    count: int
    gpus: float  # each; below 1, the actor shares one GPU with all others that ask for less than 1
    resource: str | None = None  # a custom Ray resource that their nodes must have


@dataclass(frozen=True)
class Seat:
    """One actor's place. A replacement for a dead actor takes the same seat."""

    group: Any
    bundle: int
    gpus: float
    hardware: Hardware

    def log_size(self) -> int:
        return log_size(self.hardware.log) if self.hardware.log else 0

    def first_cause(self, offset: int) -> str | None:
        return first_cause(self.hardware.log, offset) if self.hardware.log else None

    def start(self, actor_class: type, *arguments: object) -> Any:
        variables = {
            "OMP_NUM_THREADS": str(self.hardware.threads),
            "DS_ACCELERATOR": self.hardware.device,
            # Actors that share cores must not spin while they wait, and large buffers should stay mapped.
            "GOMP_SPINCOUNT": "3000",
            "MALLOC_MMAP_THRESHOLD_": str(2**29),
            "MALLOC_TRIM_THRESHOLD_": str(2**30),
        }
        options = {
            "num_cpus": 0,
            "num_gpus": self.gpus,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
            "runtime_env": {"env_vars": variables},
        }
        return ray.remote(**options)(actor_class).remote(self.hardware, *arguments)


def _nodes() -> list[dict[str, float]]:
    return [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def choose_device(device: str) -> str:
    return device if device != "auto" else "cuda" if any(node.get("GPU") for node in _nodes()) else "cpu"


def threads_each(busy_actors: int) -> int:
    """Matrix products slow down several times over when their threads have to share cores."""
    return max(1, int(max(node.get("CPU", 1) for node in _nodes())) // busy_actors)


def single_node() -> bool:
    return len(_nodes()) == 1


def check_store(row_bytes: int, rows: int) -> None:
    smallest = min(node.get("object_store_memory", 0) for node in _nodes())
    require(
        rows * row_bytes <= SPILL_THRESHOLD * smallest,
        f"The stream holds up to {rows} rows of {row_bytes / 1e9:.2f} GB, {rows * row_bytes / 1e9:.2f} GB in all, but "
        f"a node's object store has {smallest / 1e9:.2f} GB and spills to disk past {SPILL_THRESHOLD:.0%} of that. "
        "Lower cluster.window or train.row_tokens, or enlarge the "
        "store (cluster.store_gb, or ray start --object-store-memory, and /dev/shm).",
    )


def fits(bundles: list[dict[str, float]], nodes: list[dict[str, float]]) -> bool:
    for bundle in sorted(bundles, key=lambda bundle: (-len(bundle), -bundle.get("GPU", 0))):
        node = next((node for node in nodes if all(node.get(name, 0) >= n for name, n in bundle.items())), None)
        if node is None:
            return False
        node.update({name: node[name] - amount for name, amount in bundle.items()})
    return True


def bundles_for(needs: list[Need], device: str) -> tuple[list[dict[str, float]], list[tuple[Need, int, float]]]:
    """The bundles, and each actor's need, bundle and GPUs. A bundle lies on one node, and so does an engine's."""
    bundles: list[dict[str, float]] = []
    places: list[tuple[Need, int, float]] = []
    shared: int | None = None
    for need in [role for role in needs for _ in range(role.count)]:
        gpus = need.gpus if device == "cuda" else 0
        if not (0 < gpus < 1 and shared is not None):
            wanted = {"CPU": TOKEN_CPU, "GPU": max(gpus, 1) if gpus else 0, need.resource or "": TOKEN_CPU}
            bundles.append({name: amount for name, amount in wanted.items() if name and amount})
            shared = len(bundles) - 1 if 0 < gpus < 1 else shared
        places.append((need, shared if 0 < gpus < 1 and shared is not None else len(bundles) - 1, gpus))
    return bundles, places


@contextmanager
def reserve(
    needs: list[Need], hardware: Hardware, wait_seconds: float, logs: Path | None = None
) -> Iterator[dict[str, list[Seat]]]:
    """Seats by role."""
    device = hardware.device
    bundles, places = bundles_for(needs, device)
    asked = ", ".join(
        f"{need.count} {need.role}"
        + f" with {need.gpus:g} GPUs each" * (device == "cuda")
        + f" on nodes with the resource '{need.resource}'" * bool(need.resource)
        for need in needs
        if need.count
    )
    total = sum(bundle.get("GPU", 0) for bundle in bundles)
    require(
        fits(bundles, _nodes()),
        f"The job needs {total:g} GPUs ({asked}), and that does not fit the cluster's nodes, which have "
        f"{[int(node.get('GPU', 0)) for node in _nodes()]} GPUs. Add nodes, or ask for less under cluster.*.",
    )
    group = placement_group(bundles, strategy="PACK")
    try:
        require(
            group.wait(wait_seconds),
            f"The job needs {total:g} GPUs ({asked}), but other jobs leave only "
            f"{ray.available_resources().get('GPU', 0):g} free. Run it later, or raise cluster.wait_seconds to queue.",
        )
        seats: dict[str, list[Seat]] = {need.role: [] for need in needs}
        for need, bundle, gpus in places:
            log = logs and logs / f"{need.role.removesuffix('s')}-{len(seats[need.role])}.log"
            seats[need.role].append(Seat(group, bundle, gpus, replace(hardware, log=log)))
        yield seats
    finally:
        remove_placement_group(group)
