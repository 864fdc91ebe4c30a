"""A plan as plan.json holds it, and as the console shows it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jobs.config.saving import save_recipe
from jobs.folders.outputs import PLAN, RECIPE
from jobs.planning import estimate as rates
from jobs.planning.budget import TIMED_KEYS
from jobs.planning.choices import Choices
from jobs.planning.cures import what_would_fit
from jobs.planning.estimate import Estimate
from jobs.planning.pricing import Plan, Pricer
from jobs.planning.workload import Basis
from jobs.reporting.console import counted, say, show_table
from pipeline.errors import require
from pipeline.files import write_json

FORMAT_VERSION = 1
BASES: dict[Basis, str] = {
    "assumed": "assumed, as no data.path is set (data.limit sets the number)",
    "characters": "in the data, judged by their text as the target has no tokenizer here",
    "tokenizer": "in the data",
}
ROLES = {
    "capturer": "Each GPU of an engine, at least",
    "beside_trainer": "The engine, while a trainer shares its GPU",
    "trainer": "Each trainer",
    "store": "Ray's object store, in host memory",
    "checkpoint_copy": "A checkpoint's copy, in host memory",
}


@dataclass(frozen=True, kw_only=True)
class Account:
    """docs/files.md explains each figure."""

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
    records: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    engine_arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    launch: str | None = None
    chosen: Choices

    @property
    def misfit(self) -> str:
        cure = f" It would fit with {', or '.join(self.would_fit)}." if self.would_fit else ""
        return f"The job does not fit. {self.obstacle}{cure}"


def write_plan(pricer: Pricer, plan: Plan, folder: Path, will_run: bool = False) -> Account:
    """Show the plan, write plan.json and the recipe, and return the former."""
    estimate = plan.estimate
    job = estimate.job
    load = estimate.load
    obstacle = _obstacle(estimate)
    draft = str(folder / "draft") if will_run else "DRAFT"
    account = Account(
        fits=obstacle is None,
        obstacle=obstacle,
        would_fit=what_would_fit(pricer, plan) if obstacle else [],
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
        assumptions=_assumptions(estimate, pricer.workload.basis),
        records=load.records + load.past_limit,
        left_out={"too_long": load.too_long, "cut_short": estimate.cut_short, "past_limit": load.past_limit},
        engine_arguments={} if obstacle else estimate.memory.engine_arguments,
        launch=estimate.memory.launch(draft) if obstacle is None and estimate.engine.is_served else None,
        chosen=plan.chosen,
    )
    _show(estimate, account)
    timed = TIMED_KEYS if job.settings.plan.hours else ()  # which a build with the recipe must be free to revise
    save_recipe(job.settings, {*pricer.given, *(plan.chosen.keys() - timed)}, folder / RECIPE)
    revise_plan(account, folder)
    return account


def revise_plan(account: Account, folder: Path) -> None:
    write_json(folder / PLAN, asdict(account))


def read_account(folder: Path) -> Account | None:
    """Return the plan in this folder, unless it is gone or damaged."""
    try:
        account = TypeAdapter(Account).validate_json((folder / PLAN).read_bytes())
    except (OSError, ValidationError):
        return None
    require(account.format <= FORMAT_VERSION, f"{folder / PLAN} was written by a newer blockdraft. Upgrade to go on.")
    return account


def duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.1f} hours"
    return f"{60 * hours:.0f} min" if hours >= 5 / 60 else f"{max(0.1, 60 * hours):.1f} min"


def _obstacle(estimate: Estimate) -> str | None:
    if estimate.is_over_budget:
        least = duration(estimate.hours["total"])
        return f"It takes {least} at least, and plan.hours is {estimate.settings.plan.hours:g}."
    memory = estimate.memory
    is_too_large = estimate.obstacle == memory.obstacle and not memory.engine_fits and memory.are_weights_too_large
    if is_too_large and estimate.machine.gpus and not estimate.target.quantisation:
        return f"{estimate.obstacle} A quantised checkpoint of the target would need less."
    return estimate.obstacle


def _show(estimate: Estimate, account: Account) -> None:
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
    for line in _data_lines(estimate):
        say(line)
    roles = ROLES if machine.gpus else {**ROLES, "capturer": "The target"}
    sizes = [[roles[name], f"{size:,.1f}"] for name, size in estimate.memory.gb.items()]
    sizes += [[f"Disk: {name.replace('_', ' ')}", f"{size:,.1f}"] for name, size in estimate.disk_gb.items() if size]
    show_table(["Memory and disk", "GB"], sizes)
    show_table(["Phase", "Estimate"], [[phase, duration(hours)] for phase, hours in estimate.hours.items()])
    if account.launch and machine.gpus:
        say(f"The drafter will be served with:\n  {account.launch}")
    say("Assumptions:")
    for assumption in account.assumptions:
        say(f"- {assumption}")


def _data_lines(estimate: Estimate) -> Iterator[str]:
    load = estimate.load
    settings = estimate.settings
    yield (
        f"Lengths: answers of up to {estimate.longest_answer:,} tokens, "
        f"in samples of up to {estimate.job.identity.data.longest:,}."
    )
    if load.too_long:
        yield (
            f"Left out: {counted(load.too_long, 'record')}, whose prompts of up to {load.longest_prompt:,} tokens "
            f"leave no room to answer within {estimate.length_limit}."
        )
    if estimate.cut_short:
        yield (
            f"Cut short: about {counted(estimate.cut_short, 'record')}, which will lose later turns or the end of an "
            f"answer within {estimate.length_limit}."
        )
    if load.past_limit:
        yield (
            f"Left out: {counted(load.past_limit, 'record')}, as plan.hours has time only for the first "
            f"{settings.data.limit:,} of a source."
        )
    if settings.plan.hours and estimate.hours["total"] < settings.plan.hours / rates.OVER_BUDGET:
        yield "The job does not need all of plan.hours. More prompts or more steps would put the rest to use."
    if settings.plan.hours and estimate.hours["total"] > settings.plan.hours and estimate.obstacle is None:
        yield f"The job is longer than plan.hours={settings.plan.hours:g}, and the plan has nothing left to shorten."
    busy = estimate.training_seconds
    if estimate.machine.gpus and max(busy, key=busy.__getitem__) == "driver":
        share = max(busy["capturers"], busy["trainers"]) / busy["driver"]
        yield (
            f"The driver passes on {1 / rates.DRIVER_SECONDS:.0f} micro-batches a second, which keeps the GPUs "
            f"{share:.0%} busy in training. Fewer would train as fast, or raise train.row_tokens and train.row_blocks."
        )


def _layout(estimate: Estimate) -> str:
    layout = estimate.job.layout
    engine = estimate.settings.target
    if layout.shares_gpu:
        return f"a {engine.engine} engine and a trainer share one GPU"
    return (
        f"{counted(layout.capturers.count, f'{engine.engine} engine')} of {counted(engine.tensor_parallel, 'GPU')} "
        f"and {counted(layout.trainers.count, 'trainer')}, on {layout.gpus} of {estimate.machine.gpus} GPUs"
    )


def _assumptions(estimate: Estimate, basis: Basis) -> list[str]:
    load = estimate.load
    size = estimate.size
    weights = "by its files" if size.weights_known else f"as {estimate.target.quantisation or 'bf16'}"
    answers = "One answer to each" if load.answers == 1 else f"{load.answers:.1f} answers to each on average"
    guess = (
        "like those in the data" if estimate.workload.answer_tokens else "by a guess. A reasoning target may write more"
    )
    lines = [
        f"{load.samples:,} prompts of about {load.prompt_tokens:,.0f} tokens, {BASES[basis]}.",
        f"{answers}, of about {estimate.answer_tokens:,.0f} tokens, {guess}.",
        f"The target has {size.parameters / 1e9:,.1f}B parameters by its config, and takes "
        f"{size.weight_bytes / 1e9:,.1f} GB {weights}.",
    ]
    if load.kept.share:
        lines.append(
            f"{load.kept.share:.0%} of the answers are kept as they were logged, with about {load.kept.tokens:,.0f} "
            f"tokens and up to {load.kept.longest:,}, and take no time to write."
        )
    if estimate.settings.target.url:
        lines.append("The server at target.url writes the answers, as fast as one engine here would.")
    lines += estimate.engine.remarks
    if estimate.machine.remark:
        lines.append(estimate.machine.remark)
    if estimate.machine.gpus == 0:
        return [*lines, "Times are estimates, scaled from a moment's timing of this processor."]
    return [
        *lines,
        f"GPU hours are estimates by counting, and no run on a GPU has checked them: prefill at "
        f"{rates.PREFILL_SHARE:.0%} of the published bf16 rate (half that with experts), training at "
        f"{rates.TRAINING_SHARE:.0%}, and decoding at {rates.BANDWIDTH_SHARE:.0%} of the memory's bandwidth.",
    ]
