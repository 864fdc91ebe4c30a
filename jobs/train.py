"""`blockdraft train`: train a drafter, export it, and measure it by real decoding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobs.cluster.layout import check_layout
from jobs.config.saving import save_config
from jobs.config.schema import Settings
from jobs.launch.cli import main
from jobs.reporting.console import say, warn
from jobs.training.driver import Driver
from jobs.training.resume import check_continues
from jobs.training.run import plan_run
from jobs.training.stopping import StopRequested
from pipeline.training.checkpoint import Checkpoints


def run(settings: Settings, folder: Path, on_phase: Callable[[str], None] = lambda phase: None) -> dict[str, Any]:
    check_layout(settings.cluster, settings.target, training=True)
    checkpoints = Checkpoints(folder / "checkpoints")
    checkpoint = checkpoints.latest(warn)
    planned = plan_run(settings, checkpoint.state if checkpoint else None)
    if checkpoint is not None:
        check_continues(
            checkpoint.state, planned.identity, planned.initialisation.target, settings.cluster.dtype, folder
        )
        say(f"Resuming from step {checkpoint.state.step} of {planned.steps}.")
    on_phase("train")
    save_config(settings, folder, "train")
    say(f"Writing to {folder}")
    try:
        return Driver(settings, planned, folder, checkpoints, on_phase).finish_run(checkpoint)
    except StopRequested:
        saved = checkpoints.steps()
        progress = f"Saved up to step {saved[-1]}" if saved else "No step was finished"
        say(f"{progress}. Run the same command to resume.")
        raise


if __name__ == "__main__":
    main("train")
