"""`blockdraft train`: train a drafter, export it, and measure it by real decoding."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.cluster.layout import check_layout
from jobs.config.schema import Settings
from jobs.launch.cli import main
from jobs.reporting.console import say, warn
from jobs.training.driver import Driver
from jobs.training.finishing import publish
from jobs.training.resume import check_continues
from jobs.training.run import plan_run
from pipeline.training.checkpoint import Checkpoints


def run(settings: Settings, folder: Path) -> dict[str, Any]:
    with checked_driver(settings, folder) as driver:
        final = driver.train()
        driver.export(final)
        measured = driver.measure()
        result = driver.report(final, measured)
    publish(result, settings.export)
    return asdict(result.summary)


def checked_driver(settings: Settings, folder: Path) -> Driver:
    """Refuse what can be known to fail. The run's folder is not written to, and no actor starts, until it is opened."""
    check_layout(settings.cluster, settings.target, training=True)
    checkpoints = Checkpoints(folder / "checkpoints")
    checkpoint = checkpoints.latest(warn)
    planned = plan_run(settings, checkpoint.state if checkpoint else None)
    if checkpoint is not None:
        check_continues(
            checkpoint.state, planned.identity, planned.initialisation.target, settings.cluster.dtype, folder
        )
        say(f"Resuming from step {checkpoint.state.step} of {planned.steps}.")
    return Driver(settings, planned, folder, checkpoint)


if __name__ == "__main__":
    main("train")
