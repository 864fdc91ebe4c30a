"""A plan as plan.json holds it, and as the console shows it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from jobs.config.saving import save_recipe
from jobs.folders.outputs import PLAN, RECIPE
from jobs.planning import estimate as rates
from jobs.planning.choices import Choices
from jobs.planning.estimate import Estimate
from jobs.planning.planner import Plan, Planner
from jobs.reporting.console import say, show_table
from pipeline.errors import require
from pipeline.files import object_in, write_json

FORMAT_VERSION = 1
ROLES = {
    "capturer": "Each GPU of an engine, at least",
    "trainer": "Each trainer",
    "store": "Ray's object store, in host memory",
    "checkpoint_copy": "A checkpoint's copy, in host memory",
}


def write_plan(planner: Planner, plan: Plan, given: Collection[str], folder: Path) -> dict[str, Any]:
    """Show the plan, write plan.json and the recipe, and return the former."""
    estimate = plan.estimate
    show_plan(plan)
    account = _account_of(plan, planner.what_would_fit(estimate.machine) if estimate.obstacle else [])
    save_recipe(estimate.settings, {*given, *plan.chosen}, folder / RECIPE)
    write_json(folder / PLAN, account)
    return account


def choices_in(folder: Path) -> Choices | None:
    """Return what the plan in this folder chose, unless it is gone or damaged."""
    file = folder / PLAN
    match object_in(file.read_bytes()) if file.is_file() else None:
        case {"format": int(version), "chosen": dict(chosen)}:
            require(version <= FORMAT_VERSION, f"{file} was written by a newer blockdraft. Upgrade to go on.")
            return chosen
    return None


def misfit(account: dict[str, Any]) -> str:
    cure = "A quantised checkpoint of the target would need less."
    if account["would_fit"]:
        cure = f"It would fit with {', or '.join(account['would_fit'])}. {cure}"
    return f"The job does not fit. {account['obstacle']} {cure}"


def _account_of(plan: Plan, would_fit: list[str]) -> dict[str, Any]:
    estimate = plan.estimate
    settings = estimate.settings
    return {
        "format": FORMAT_VERSION,
        "fits": estimate.obstacle is None,
        "obstacle": estimate.obstacle,
        "would_fit": would_fit,
        "gpus": estimate.machine.gpus,
        "gpu": estimate.machine.card.name if estimate.machine.gpus else None,
        "gpus_used": estimate.gpus_used,
        "drafter": estimate.config.kind,
        "drafter_parameters": estimate.drafter.parameters,
        "tensor_parallel": settings.target.tensor_parallel,
        "capturers": settings.cluster.capturers,
        "trainers": settings.cluster.trainers,
        "steps": estimate.steps,
        "memory_gb": estimate.memory_gb,
        "disk_gb": estimate.disk_gb,
        "hours": estimate.hours,
        "assumptions": _assumptions(estimate),
        "chosen": plan.chosen,
    }


def duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1.5 else f"{max(1, round(60 * hours))} min"


def show_plan(plan: Plan) -> None:
    estimate = plan.estimate
    settings = estimate.settings
    config = estimate.config
    machine = estimate.machine
    say(f"Plan for {estimate.target.path} on {machine.describe()}")
    say(
        f"Drafter: {config.kind}, {len(config.layer_types)} layers, {config.proposals} proposals, "
        f"{estimate.drafter.parameters / 1e6:,.0f}M parameters."
    )
    if machine.gpus:
        say(f"Layout: {_layout(estimate)}.")
    say(
        f"Training: {estimate.steps:,} steps of {settings.train.batch_size} samples, in micro-batches of up to "
        f"{settings.train.row_tokens:,} tokens and {settings.train.row_blocks:,} blocks."
    )
    roles = ROLES if machine.gpus else {**ROLES, "capturer": "The target"}
    sizes = [[roles[name], f"{size:,.1f}"] for name, size in estimate.memory_gb.items()]
    sizes += [[f"Disk: {name.replace('_', ' ')}", f"{size:,.1f}"] for name, size in estimate.disk_gb.items() if size]
    show_table(["Memory and disk", "GB"], sizes)
    show_table(["Phase", "Estimate"], [[phase, duration(hours)] for phase, hours in estimate.hours.items()])
    say("Assumptions:")
    for assumption in _assumptions(estimate):
        say(f"- {assumption}")


def _layout(estimate: Estimate) -> str:
    settings = estimate.settings
    if estimate.shares_gpu:
        return f"a {settings.target.engine} engine and a trainer share one GPU"
    return (
        f"{settings.cluster.capturers} {settings.target.engine} engine(s) of {settings.target.tensor_parallel} GPU(s) "
        f"and {settings.cluster.trainers} trainer(s), on {estimate.gpus_used} of {estimate.machine.gpus} GPUs"
    )


def _assumptions(estimate: Estimate) -> list[str]:
    workload = estimate.workload
    size = estimate.size
    source = "in the data" if workload.is_counted else "assumed, as no data.path is set (data.limit sets the number)"
    weights = "by its files" if size.weights_known else f"as {estimate.target.quantisation or 'bf16'}"
    lines = [
        f"{workload.samples:,} prompts of about {workload.prompt_tokens:,.0f} tokens, {source}.",
        f"One answer to each, of about {estimate.answer_tokens:,.0f} tokens. A reasoning target may write several "
        "times as much.",
        f"The target has {size.parameters / 1e9:,.1f}B parameters by its config, and takes "
        f"{size.weight_bytes / 1e9:,.1f} GB {weights}.",
    ]
    if estimate.machine.gpus == 0:
        return [*lines, "Times are estimates, scaled from a moment's timing of this processor."]
    return [
        *lines,
        f"GPU hours are estimates by counting, and no run on a GPU has checked them: prefill at "
        f"{rates.PREFILL_SHARE:.0%} of the published bf16 rate (half that with experts), training at "
        f"{rates.TRAINING_SHARE:.0%}, and decoding at {rates.BANDWIDTH_SHARE:.0%} of the memory's bandwidth.",
    ]
