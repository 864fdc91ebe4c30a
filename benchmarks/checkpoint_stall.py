"""How long a checkpoint stops training: `python -m benchmarks.checkpoint_stall [key=value...]`."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from actors.trainer import TrainerSetup
from actors.trainer_group import TrainerGroup
from jobs.cluster.layout import open_layout
from jobs.launch.running import read_invocation
from jobs.inputs.target import open_target
from jobs.training.drafter import choose_initialisation
from pipeline.training.checkpoint import Checkpoints, RunState

REPEATS = 4


def main(overrides: list[str], folder: Path) -> None:
    settings = read_invocation("comparison", ["drafter.layers=16", *overrides]).settings
    train = settings.train
    initialisation = choose_initialisation(settings.drafter, train, open_target(settings.target), settings.seed)
    setup = TrainerSetup(initialisation, train.betas, train.weight_decay, train.clip)
    checkpoints = Checkpoints(folder / "checkpoints")
    blank: dict[str, Any] = {"identity": {}, "drafter": {}, "skipped_steps": 0, "skipped_in_a_row": 0}
    blank |= dict.fromkeys(("run_id", "target_path", "target_type", "dtype", "drafter_kind"), "")
    with (
        open_layout(settings.cluster, settings.target, folder, training=True) as layout,
        TrainerGroup(layout.trainers, settings.cluster.timeout, setup) as trainers,
    ):
        trainers.join(folder, None)
        print("| Size | Training stops for | The write takes | Ratio |")
        for step in range(REPEATS):
            start = time.perf_counter()
            trainers.begin_save(checkpoints, RunState(step=step, **blank))
            stall = time.perf_counter() - start
            trainers.is_saved(wait=True)
            writing = time.perf_counter() - start - stall
            size = sum(file.stat().st_size for file in checkpoints.folder(step).iterdir())
            print(f"| {size / 1e9:.2f} GB | {stall:.2f} s | {writing:.2f} s | {stall / writing:.2f} |", flush=True)
            checkpoints.prune(step, keep=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
