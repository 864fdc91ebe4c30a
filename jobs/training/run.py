"""Everything about a training run that is settled, and checked, before its actors start."""

from dataclasses import dataclass, replace
from pathlib import Path

from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.folders.outputs import RUN_ID
from jobs.inputs.prompts import PromptReader
from jobs.inputs.target import open_target
from jobs.migrations.checkpoints import checkpoints_in
from jobs.reporting.console import counted, say, warn
from jobs.resolving.drafter import choose_drafter
from jobs.resolving.job import Job, resolve
from jobs.training.beginning import new_record, present_state, read_data, training_sources
from jobs.training.checks import check_training, first_weights
from jobs.training.prompts import Prompts, given_prompts, own_prompts, prompt_sources
from jobs.training.record import RunRecord, write_record
from jobs.training.resume import resumed
from pipeline.data.chat.template import today
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions
from pipeline.files import replacing
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.training.initialisation import Initialisation


@dataclass(frozen=True)
class Run:
    job: Job
    record: RunRecord
    folder: Path
    checkpoints: Checkpoints
    checkpoint: Checkpoint | None  # to go on from
    initialisation: Initialisation
    sampler: Sampler
    reader: PromptReader
    prompts: Prompts

    @property
    def beginning(self) -> RunState:
        return replace(self.record.beginning, **present_state(self.job))

    def store(self) -> None:
        """Write the settings and, for a new run, the record."""
        save_config(self.job.settings, self.folder, "train")
        with replacing(self.folder / RUN_ID) as file:
            file.write_text(self.record.beginning.run_id)
        if self.checkpoint is None:
            write_record(self.record, self.folder)


def open_run(invocation: Invocation, gpus: int) -> Run:
    """Resolve a new run, or load the record of the one that has a checkpoint in the folder."""
    settings = invocation.settings
    folder = invocation.folder
    checkpoints = checkpoints_in(folder / "checkpoints")
    checkpoint = checkpoints.latest(warn)
    sources = [] if checkpoint else training_sources(settings)
    asked = prompt_sources(settings)
    target = open_target(settings.target)
    if checkpoint is None:
        record, date = None, today()
        initialisation = first_weights(settings, target, choose_drafter(settings, target))
    else:
        settings, record = resumed(invocation, target, checkpoint.state)
        date = str(record.beginning.date)
        initialisation = Initialisation(record.identity.drafter, target, settings.seed)
    drafter = initialisation.config
    check_training(settings, target, drafter, gpus)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, drafter.proposals, date)
    sets = reader.request_sets(asked, settings.eval.prompts, is_data=False) if settings.eval.prompts else {}

    data = record.data if record else read_data(settings, target, sources, date)
    job = resolve(settings, target, data.size, gpus, stored=record.identity if record else None)
    record = record or new_record(job, data, date, folder, invocation.written.choices)
    prompts = given_prompts(sets, data) if sets else own_prompts(settings.eval.prompts, reader, data)
    say(
        f"Plan: {counted(job.identity.steps, 'step')} of {counted(settings.train.batch_size, 'sample')}, "
        f"out of {counted(data.size.samples, 'sample')} to train on."
    )
    if checkpoint is not None:
        job = replace(job, layout=replace(job.layout, dtype=checkpoint.state.dtype))
        say(f"Resuming from step {checkpoint.state.step} of {job.identity.steps}.")
    return Run(job, record, folder, checkpoints, checkpoint, initialisation, _sampler(job, record), reader, prompts)


def _sampler(job: Job, record: RunRecord) -> Sampler:
    settings = job.settings
    used = record.data.split.used
    weights = settings.data.weights or [len(own) for own in used]
    options = SamplerOptions(
        seed=settings.seed,
        batch_size=settings.train.batch_size,
        anchors=settings.train.anchors,
        proposals=job.identity.drafter.proposals,
        max_tokens=settings.train.row_tokens,
        max_blocks=settings.train.row_blocks,
    )
    return Sampler([Part(*part) for part in zip(record.data.prepared, used, weights, strict=True)], options)
