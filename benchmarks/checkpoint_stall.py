"""How long a checkpoint stops training: `python -m benchmarks.checkpoint_stall [key=value...]`."""

import sys
import tempfile
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from actors.trainer import TrainerSetup
from actors.trainer_group import TrainerGroup
from jobs.cluster.places import gpus_at_hand, reserve_places
from jobs.inputs.target import open_target
from jobs.launch.running import read_invocation
from jobs.resolving.drafter import choose_drafter
from jobs.resolving.layout import resolve_layout
from jobs.training.checks import first_weights
from pipeline.training.checkpoint import Checkpoints, RunState

REPEATS = 4


def main(overrides: list[str], folder: Path) -> None:
    settings = read_invocation("comparison", ["drafter.layers=16", *overrides]).settings
    train = settings.train
    target = open_target(settings.target)
    initialisation = first_weights(settings, target, choose_drafter(settings, target))
    setup = TrainerSetup(initialisation, train.betas, train.weight_decay, train.clip)
    checkpoints = Checkpoints(folder / "checkpoints")
    blank: dict[str, Any] = dict.fromkeys((field.name for field in fields(RunState)), 0)
    with (
        gpus_at_hand(settings, trains=True) as gpus,
        reserve_places(resolve_layout(settings, gpus, trains=True), settings, folder) as places,
        TrainerGroup(places.trainers, settings.cluster.timeout, setup) as trainers,
    ):
        trainers.join(folder, None)
        print("| Size | Training stops for | The write takes | Ratio |")
        for step in range(REPEATS):
            start = time.perf_counter()
            trainers.begin_save(checkpoints, replace(RunState(**blank), step=step))
            stall = time.perf_counter() - start
            trainers.is_saved(wait=True)
            writing = time.perf_counter() - start - stall
            size = sum(file.stat().st_size for file in checkpoints.folder(step).iterdir())
            print(f"| {size / 1e9:.2f} GB | {stall:.2f} s | {writing:.2f} s | {stall / writing:.2f} |", flush=True)
            checkpoints.prune(step, keep=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
