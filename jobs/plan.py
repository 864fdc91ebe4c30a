"""`blockdraft plan`: choose settings for a target and the GPUs at hand, without the target's weights."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DEMO_CORPUS
from jobs.folders.outputs import RECIPE
from jobs.inputs.prompts import PromptReader
from jobs.launch.cli import main
from jobs.planning.account import write_plan
from jobs.planning.planner import make_plan
from jobs.planning.pricing import Plan, open_pricer
from jobs.reporting.console import say, warn
from jobs.training.prompts import given_sets, prompt_sources
from jobs.training.splitting import require_unmeasured
from pipeline.target.spec import TargetSpec


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    pricer = open_pricer(settings, invocation.given, folder)
    is_assumed = pricer.workload.basis == "assumed"
    plan = make_plan(pricer)
    if plan.fits and pricer.tokenising is not None:
        _check_prompts(plan, pricer.tokenising, folder)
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


def _check_prompts(plan: Plan, target: TargetSpec, folder: Path) -> None:
    """Try any grammar, and the prompts of eval.path, as `build` will."""
    settings = plan.settings
    proposals = plan.estimate.job.identity.drafter.proposals
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, proposals)
    require_unmeasured(settings.data, folder, reader, given_sets(settings, prompt_sources(settings), reader))


if __name__ == "__main__":
    main("plan")
