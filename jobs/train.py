"""`blockdraft train`: train a drafter, export it, and measure it by real decoding."""

from dataclasses import asdict
from typing import Any

from jobs.cluster.places import gpus_at_hand
from jobs.config.loading import Invocation
from jobs.launch.cli import main
from jobs.reporting.tracking import Tracker
from jobs.training.driver import Driver
from jobs.training.finishing import publish
from jobs.training.run import open_run


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    with Tracker(invocation) as tracker:
        with gpus_at_hand(settings, trains=True) as gpus, Driver(open_run(invocation, gpus), tracker) as driver:
            final = driver.train()
            driver.export(final)
            result = driver.measure_and_report(final)
        publish(result, settings.export)
    return asdict(result.summary)


if __name__ == "__main__":
    main("train")
