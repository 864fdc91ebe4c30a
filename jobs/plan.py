"""`blockdraft plan`: choose settings for a target and the GPUs at hand, without the target's weights."""

import shlex
from dataclasses import asdict
from typing import Any

from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DEMO_CORPUS
from jobs.folders.outputs import RECIPE
from jobs.launch.cli import main
from jobs.planning.account import write_plan
from jobs.planning.machine import find_machine
from jobs.planning.planner import make_plan
from jobs.planning.pricing import open_pricer
from jobs.reporting.console import say, warn


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    machine = find_machine(settings.plan, settings.cluster)
    pricer = open_pricer(settings, invocation.given, machine, folder)
    is_assumed = pricer.workload.basis == "assumed"
    plan = make_plan(pricer)
    save_config(settings, folder, "plan")
    account = write_plan(pricer, plan, folder)
    if account.fits:
        recipe = shlex.join(["--config-dir", str(folder), "--config-name", "recipe"])
        if "target.path" not in invocation.given:
            recipe += f" target.path={settings.target.path}"
        if settings.data.path is None:
            recipe += f" data.path={'PROMPTS' if is_assumed else DEMO_CORPUS}"
        say(f"The settings are in {folder / RECIPE}. Run them with:\n  blockdraft build {recipe}")
        if is_assumed:
            say("For lengths and hours that follow from your prompts, plan again with data.path.")
    else:
        warn(account.misfit)
    return asdict(account)


if __name__ == "__main__":
    main("plan")
