"""One run on one node and on three: `python -m benchmarks.locality [key=value...]`."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
import torch
from ray._private import node, parameter

from actors.runtime.cluster import connected, private_home
from actors.runtime.environment import environment
from jobs.config.schema import DEMO_TARGET
from jobs.launch import cli
from pipeline.training.checkpoint import Checkpoints

RUN = (
    *(f"target.path={DEMO_TARGET}", "data.path=demo-corpus"),
    *("train.steps=20", "train.batch_size=12", "train.row_tokens=64", "eval.prompts=0", "wandb.mode=disabled"),
)


@contextmanager
def extra_node(gpus: int = 0) -> Iterator[None]:
    """Add a node on this machine to the private cluster."""
    options = parameter.RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=gpus,
        object_store_memory=200_000_000,
        dashboard_agent_listen_port=0,
    )
    before = len(ray.nodes())
    with tempfile.TemporaryDirectory() as home:
        with environment(private_home(Path(home))):
            added = node.Node(options, shutdown_at_exit=False, spawn_reaper=False)
        try:
            while len(ray.nodes()) == before:
                time.sleep(0.1)
            yield
        finally:
            added.kill_all_processes(check_alive=False, allow_graceful=True)


def _train(folder: Path, actors: int, overrides: list[str]) -> torch.Tensor:
    layout = (f"cluster.capturers={actors}", f"cluster.trainers={actors}", "cluster.device=cpu")
    cli.run("train", [*RUN, *layout, f"output_dir={folder}", *overrides])
    checkpoint = Checkpoints(folder / "checkpoints").latest(print)
    assert checkpoint is not None
    return torch.cat([weight.flatten() for _, weight in sorted(checkpoint.weights().items())])


def measure(folder: Path, nodes: int, overrides: list[str]) -> dict[str, float]:
    with connected("local", store_gb=1), ExitStack() as stack:
        alone = _train(folder / "one", 1, overrides)
        for _ in range(nodes - 1):
            stack.enter_context(extra_node())
        spread = _train(folder / "several", nodes, overrides)
    steps = [json.loads(line) for line in (folder / "several" / "metrics.jsonl").read_text().splitlines()]
    return {
        "nodes_used": max(step["nodes"] for step in steps),
        "local_share": sum(step["local_share"] * step["tokens"] for step in steps) / sum(s["tokens"] for s in steps),
        "weights_difference": float((spread - alone).norm() / alone.norm()),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(Path(scratch), 3, sys.argv[1:]))
