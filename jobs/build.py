"""`blockdraft build`: plan, have the target answer the prompts, train on the answers, export and measure.

Each phase is the command of that name, in the same folder, and so resumes as that command does.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.runtime.cluster import connected
from jobs import regenerate, train
from jobs.cluster.layout import check_layout, report_loss
from jobs.config.saving import save_config
from jobs.config.schema import DataSettings, Settings
from jobs.config.values import input_paths
from jobs.folders.outputs import ANSWERS, has_begun
from jobs.folders.ownership import check_free, owned
from jobs.inputs.sources import eval_sources
from jobs.inputs.target import open_target
from jobs.launch.cli import main
from jobs.planning.account import choices_in, duration, misfit, write_plan
from jobs.planning.machine import find_machine
from jobs.planning.planner import Plan, Planner
from jobs.planning.workload import count_workload
from jobs.reporting.console import say
from jobs.training.run import checked_initialisation
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.training.checkpoint import Checkpoints

PHASES = ("plan", "regenerate", "train", "export", "evaluate")


def run(settings: Settings, folder: Path, given: Collection[str]) -> dict[str, Any]:
    require(
        settings.data.weights is None,
        "build joins the answers of all sources, so data.weights would be lost. Run regenerate for each, then train.",
    )
    for command in ("regenerate", "train"):
        check_free(folder, command, input_paths(settings))
    _announce("plan", {})
    plan = _plan(settings, folder, given)
    planned = plan.estimate.settings
    hours = plan.estimate.hours
    training = replace(planned, data=_as_answers(planned.data, folder))
    drafter = _checked_drafter(training)
    if not has_begun(folder):
        save_config(planned, folder, "build")

    def on_phase(phase: str) -> None:
        if phase == "train":  # only now is it known that the settings continue what the folder holds
            save_config(planned, folder, "build")
        _announce(phase, hours)

    with connected(planned.cluster.address, planned.cluster.store_gb, report_loss):
        _announce("regenerate", hours)
        with owned(folder, "regenerate", {}):
            regenerate.run(planned, folder, drafter, is_final=bool(Checkpoints(folder / "checkpoints").steps()))
        with owned(folder, "train", {}):
            return train.run(training, folder, on_phase)


def _plan(settings: Settings, folder: Path, given: Collection[str]) -> Plan:
    machine = find_machine(settings.plan, settings.cluster)
    planner = Planner(settings, given, count_workload(settings.data, folder))
    earlier = choices_in(folder) if has_begun(folder) else None
    if earlier is not None:
        say("Going on with the plan that this build began with.")
        return planner.with_choices(earlier, machine)
    plan = planner.plan(machine)
    with owned(folder, "plan", {}):
        account = write_plan(planner, plan, given, folder)
    require(account["fits"], misfit(account))
    return plan


def _as_answers(data: DataSettings, folder: Path) -> DataSettings:
    """Keep how samples are made, and drop how the prompts were read."""
    usual = DataSettings()
    reading = ("config", "split", "revision", "limit", "columns")
    return replace(data, path=str(folder / ANSWERS), **{name: getattr(usual, name) for name in reading})


def _checked_drafter(settings: Settings) -> DrafterConfig:
    """Find now what would otherwise stop the job only after all the answers are written."""
    check_layout(settings.cluster, settings.target, training=True)
    initialisation = checked_initialisation(settings, open_target(settings.target))
    if settings.eval.path:
        eval_sources(settings.eval.path, settings.data.encoding)
    return initialisation.config


def _announce(phase: str, hours: dict[str, float]) -> None:
    number = PHASES.index(phase)
    left = sum(hours.get(name, 0) for name in PHASES[number:])
    estimate = f" By the plan, this and the rest take {duration(left)}." if left else ""
    say(f"\nPhase {number + 1} of {len(PHASES)}: {phase}.{estimate}")


if __name__ == "__main__":
    main("build")
