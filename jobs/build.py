"""`blockdraft build`: plan, have the target answer the prompts, train on the answers, export and measure.

Each phase is the command of that name, in the same folder, and so resumes as that command does.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actors.runtime.cluster import connected
from jobs.cluster.places import gpus_at_hand, report_loss
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DataSettings, Settings
from jobs.config.validation import with_values
from jobs.config.values import input_paths
from jobs.exporting.hub import check_push
from jobs.folders.outputs import ANSWERS, has_begun
from jobs.folders.ownership import check_free, owned
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import as_served, open_target
from jobs.launch.cli import main
from jobs.migrations.checkpoints import reads_prompts_as_today
from jobs.planning.account import duration, read_account, write_plan
from jobs.planning.machine import find_machine
from jobs.planning.planner import Planner, open_choices
from jobs.planning.workload import count_workload
from jobs.regenerate import Answering
from jobs.reporting.console import say
from jobs.resolving.drafter import choose_drafter
from jobs.training.beginning import require_inputs
from jobs.training.checks import check_training, first_weights
from jobs.training.driver import Driver
from jobs.training.finishing import publish
from jobs.training.prompts import prompt_sources
from jobs.training.run import open_run
from pipeline.errors import UserError, require
from pipeline.serving.origin import Origin
from pipeline.training.checkpoint import Checkpoints

PHASES = ("plan", "regenerate", "train", "export", "evaluate")


def run(invocation: Invocation) -> dict[str, Any]:
    folder = invocation.folder
    if not has_begun(folder):
        require_inputs(invocation.settings, "build")
    require(
        invocation.settings.data.weights is None,
        "build joins the answers of all sources, so data.weights would be lost. Run regenerate for each, then train.",
    )
    for command in ("regenerate", "train"):
        check_free(folder, command, input_paths(invocation.settings))
    _announce("plan", {})
    planned, hours = _plan(invocation)
    training = replace(planned, data=_as_answers(planned.data, folder))
    has_trained = bool(Checkpoints(folder / "checkpoints").steps())
    answering = replace(invocation, settings=planned)
    are_answers_final = has_trained and (folder / ANSWERS).exists()

    with gpus_at_hand(planned, trains=True) as gpus:
        if are_answers_final and reads_prompts_as_today(folder) and _has_prompts(planned.data, folder):
            Answering(answering, gpus).check_unchanged()
        if not has_trained:
            _check_later_phases(training, gpus)
        if not has_begun(folder):
            save_config(planned, folder, "build")
        with connected(planned.cluster.address, planned.cluster.store_gb, report_loss):
            _announce("regenerate", hours)
            unanswered = {}
            if are_answers_final:
                say("The drafter has begun to train on the answers, so they stay as they are.")
            elif not has_trained or _has_prompts(planned.data, folder):
                with owned(folder, "regenerate", {}):
                    unanswered = Answering(answering, gpus).finish(will_train=True).skipped_by_reason
            with owned(folder, "train", {}):
                opened = open_run(replace(invocation, settings=training), gpus, unanswered)
                # Only now is it known that the settings continue what the folder holds.
                save_config(replace(opened.job.settings, data=planned.data), folder, "build")
                _announce("train", hours)
                with Driver(opened) as driver:
                    final = driver.train()
                    _announce("export", hours)
                    driver.export(final)
                    _announce("evaluate", hours)
                    result = driver.report(final, driver.measure())
    publish(result, planned.export)
    return asdict(result.summary)


def _plan(invocation: Invocation) -> tuple[Settings, dict[str, float]]:
    """Return the settings with the plan's choices, and the hours of each phase."""
    settings = invocation.settings
    folder = invocation.folder
    if has_begun(folder) and (account := read_account(folder)):
        say("Going on with the plan that this build began with.")
        return with_values(settings, open_choices(account.chosen, settings, invocation.given)), account.hours
    planner = Planner(settings, invocation.given, count_workload(settings.data, folder))
    plan = planner.plan(find_machine(settings.plan, settings.cluster))
    with owned(folder, "plan", {}):
        account = write_plan(planner, plan, invocation.given, folder)
    require(account.fits, account.misfit)
    return plan.estimate.settings, account.hours


def _as_answers(data: DataSettings, folder: Path) -> DataSettings:
    """Keep how samples are made, and drop how the prompts were read."""
    usual = DataSettings()
    reading = ("config", "split", "revision", "limit", "columns")
    return replace(data, path=str(folder / ANSWERS), **{name: getattr(usual, name) for name in reading})


def _check_later_phases(settings: Settings, gpus: int) -> None:
    """Find now what would otherwise stop the job only after all the answers are written."""
    target = as_served(open_target(settings.target), settings)
    drafter = choose_drafter(settings, target)
    first_weights(settings, target, drafter)
    check_training(settings, target, drafter, gpus)
    check_push(settings.export, Origin())
    prompt_sources(settings)


def _has_prompts(data: DataSettings, folder: Path) -> bool:
    try:
        return bool(data_sources(data, "prompts.jsonl", outputs_but_answers(folder)))
    except UserError:
        say("data.path cannot be read, so the build goes on with the answers that it has.")
        return False


def _announce(phase: str, hours: dict[str, float]) -> None:
    number = PHASES.index(phase)
    left = sum(hours.get(name, 0) for name in PHASES[number:])
    estimate = f" By the plan, this and the rest take {duration(left)}." if left else ""
    say(f"\nPhase {number + 1} of {len(PHASES)}: {phase}.{estimate}")


if __name__ == "__main__":
    main("build")
