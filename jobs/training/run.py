"""Everything about a training run that is settled, and checked, before its actors start."""

from dataclasses import dataclass, replace
from pathlib import Path

from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DataSettings
from jobs.evaluation.gguf_arms import check_gguf_context
from jobs.evaluation.setup import Candidate
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import prepare_sources, refuse_test_sets
from jobs.migrations.checkpoints import checkpoints_in
from jobs.reporting.console import counted, say, warn
from jobs.resolving.job import Job, resolve
from jobs.training.beginning import (
    files_digest,
    leave_run_id,
    new_record,
    present_state,
    require_inputs,
    training_sources,
)
from jobs.training.checks import check_run
from jobs.training.prompts import Prompts, given_prompts, own_prompts
from jobs.training.record import RunRecord, TrainingData, write_record
from jobs.training.splitting import split_data
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions
from pipeline.errors import require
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
    others: dict[str, Candidate]  # the drafters that it is measured against

    @property
    def beginning(self) -> RunState:
        return replace(self.record.beginning, **present_state(self.job))

    def store(self) -> None:
        """Write the settings and, for a new run, the record."""
        save_config(self.job.settings, self.folder, "train")
        leave_run_id(self.folder, self.record.beginning.run_id)
        if self.checkpoint is None:
            write_record(self.record, self.folder)


def open_run(
    invocation: Invocation,
    gpus: int,
    unanswered: dict[str, int] | None = None,
    eval_reading: DataSettings | None = None,
) -> Run:
    """Resolve a new run, or load the record of the one that has a checkpoint in the folder."""
    settings = invocation.settings
    folder = invocation.folder
    checkpoints = checkpoints_in(folder / "checkpoints")
    checkpoint = checkpoints.latest(warn)
    sources = []
    if checkpoint is None:
        require_inputs(settings, "train")
        sources = training_sources(settings)
        refuse_test_sets(sources)
    checked = check_run(invocation, gpus, checkpoint.state if checkpoint else None, eval_reading=eval_reading)
    job, record, reader, sets = checked.job, checked.record, checked.reader, checked.sets
    settings = job.settings
    if record is None:
        prepared = prepare_sources(settings.data, job.target, sources, checked.date)
        split = split_data(settings, prepared, reader.as_measured(sets))
        data = TrainingData(prepared, split, files_digest(sources), unanswered or {})
        job = resolve(settings, job.target, data.size(job.identity.drafter), gpus)
        record = new_record(job, data, checked.date, folder, invocation.written.choices)
    data = record.data
    prompts = given_prompts(sets, reader, data) if sets else own_prompts(settings.eval.prompts, reader, data)
    check_gguf_context(settings, prompts.sets)
    say(
        f"Plan: {counted(job.identity.steps, 'step')} of {counted(settings.train.batch_size, 'sample')}, "
        f"out of {counted(job.identity.data.samples, 'sample')} to train on."
    )
    if checkpoint is not None:
        say(f"Resuming from step {checkpoint.state.step} of {job.identity.steps}.")
    sampler = _sampler(job, record)
    return Run(
        job, record, folder, checkpoints, checkpoint, checked.initialisation, sampler, reader, prompts, checked.others
    )


def _sampler(job: Job, record: RunRecord) -> Sampler:
    settings = job.settings
    replies = record.data.replies
    weights = settings.data.weights or [len(own) for own in replies]
    options = SamplerOptions(
        seed=settings.seed,
        batch_size=settings.train.batch_size,
        anchors=settings.train.anchors,
        proposals=job.identity.drafter.proposals,
        max_tokens=settings.train.row_tokens,
        max_blocks=settings.train.row_blocks,
        reach=job.identity.drafter.reach,
    )
    parts = [Part(*part) for part in zip(record.data.prepared, replies, weights, strict=True)]
    require(
        settings.data.weights is None or all(map(len, replies)),
        "A source in data.path has nothing left to train on, as its replies are all in another source or in eval.path. "
        "Take it out of data.path and data.weights.",
    )
    return Sampler([part for part in parts if len(part.replies)], options)
