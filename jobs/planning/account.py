"""A plan as plan.json holds it, and as the console shows it."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from jobs.config.saving import save_recipe
from jobs.folders.outputs import PLAN, RECIPE
from jobs.planning import estimate as rates
from jobs.planning.choices import Choices
from jobs.planning.estimate import Estimate
from jobs.planning.planner import Plan, Planner
from jobs.reporting.console import counted, say, show_table
from pipeline.errors import require
from pipeline.files import write_json

FORMAT_VERSION = 1
ROLES = {
    "capturer": "Each GPU of an engine, at least",
    "trainer": "Each trainer",
    "store": "Ray's object store, in host memory",
    "checkpoint_copy": "A checkpoint's copy, in host memory",
}


@dataclass(frozen=True, kw_only=True)
class Account:
    """docs/building.md explains each figure."""

    format: int = FORMAT_VERSION
    fits: bool
    obstacle: str | None
    would_fit: list[str]
    gpus: int
    gpu: str | None
    gpus_used: int
    drafter: str
    drafter_parameters: int
    tensor_parallel: int
    capturers: int
    trainers: int
    steps: int
    memory_gb: dict[str, float]
    disk_gb: dict[str, float]
    hours: dict[str, float]
    assumptions: list[str]
    chosen: Choices

    @property
    def misfit(self) -> str:
        cure = "A quantised checkpoint of the target would need less."
        if self.would_fit:
            cure = f"It would fit with {', or '.join(self.would_fit)}. {cure}"
        return f"The job does not fit. {self.obstacle} {cure}"


def write_plan(planner: Planner, plan: Plan, given: Collection[str], folder: Path) -> Account:
    """Show the plan, write plan.json and the recipe, and return the former."""
    estimate = plan.estimate
    job = estimate.job
    show_plan(estimate)
    account = Account(
        fits=estimate.obstacle is None,
        obstacle=estimate.obstacle,
        would_fit=planner.what_would_fit(estimate.machine) if estimate.obstacle else [],
        gpus=estimate.machine.gpus,
        gpu=estimate.machine.card.name if estimate.machine.gpus else None,
        gpus_used=job.layout.gpus,
        drafter=job.identity.drafter.kind,
        drafter_parameters=estimate.drafter.parameters,
        tensor_parallel=job.settings.target.tensor_parallel,
        capturers=job.layout.capturers.count,
        trainers=job.layout.trainers.count,
        steps=job.identity.steps,
        memory_gb=estimate.memory.gb,
        disk_gb=estimate.disk_gb,
        hours=estimate.hours,
        assumptions=_assumptions(estimate),
        chosen=plan.chosen,
    )
    save_recipe(job.settings, {*given, *plan.chosen}, folder / RECIPE)
    write_json(folder / PLAN, asdict(account))
    return account


def read_account(folder: Path) -> Account | None:
    """Return the plan in this folder, unless it is gone or damaged."""
    try:
        account = TypeAdapter(Account).validate_json((folder / PLAN).read_bytes())
    except (OSError, ValidationError):
        return None
    require(account.format <= FORMAT_VERSION, f"{folder / PLAN} was written by a newer blockdraft. Upgrade to go on.")
    return account


def duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1.5 else f"{max(1, round(60 * hours))} min"


def show_plan(estimate: Estimate) -> None:
    settings = estimate.settings
    config = estimate.job.identity.drafter
    machine = estimate.machine
    say(f"Plan for {estimate.target.path} on {machine.describe()}")
    say(
        f"Drafter: {config.kind}, {len(config.layer_types)} layers, {config.proposals} proposals, "
        f"{estimate.drafter.parameters / 1e6:,.0f}M parameters."
    )
    if machine.gpus:
        say(f"Layout: {_layout(estimate)}.")
    say(
        f"Training: {estimate.job.identity.steps:,} steps of {settings.train.batch_size} samples, "
        f"in micro-batches of up to {settings.train.row_tokens:,} tokens and {settings.train.row_blocks:,} blocks."
    )
    roles = ROLES if machine.gpus else {**ROLES, "capturer": "The target"}
    sizes = [[roles[name], f"{size:,.1f}"] for name, size in estimate.memory.gb.items()]
    sizes += [[f"Disk: {name.replace('_', ' ')}", f"{size:,.1f}"] for name, size in estimate.disk_gb.items() if size]
    show_table(["Memory and disk", "GB"], sizes)
    show_table(["Phase", "Estimate"], [[phase, duration(hours)] for phase, hours in estimate.hours.items()])
    say("Assumptions:")
    for assumption in _assumptions(estimate):
        say(f"- {assumption}")


def _layout(estimate: Estimate) -> str:
    layout = estimate.job.layout
    engine = estimate.settings.target
    if layout.shares_gpu:
        return f"a {engine.engine} engine and a trainer share one GPU"
    return (
        f"{counted(layout.capturers.count, f'{engine.engine} engine')} of {counted(engine.tensor_parallel, 'GPU')} "
        f"and {counted(layout.trainers.count, 'trainer')}, on {layout.gpus} of {estimate.machine.gpus} GPUs"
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
