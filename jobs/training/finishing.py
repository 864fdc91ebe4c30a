"""What follows the last step: export the drafter, measure it, report, and publish."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from actors.engines.protocol import Draft
from jobs.config.schema import ExportSettings
from jobs.config.secrets import masked
from jobs.config.values import values_of
from jobs.evaluation.measure import evaluate
from jobs.evaluation.setup import Candidate, MeasurementSetup
from jobs.exporting.hub import check_push, push
from jobs.exporting.vocabulary import keep_frequent_tokens
from jobs.exporting.writing import pair_of_run, write_export
from jobs.inputs.gguf import gguf_target
from jobs.reporting.advice import training_advice
from jobs.reporting.card import read_findings, write_model_card
from jobs.reporting.closing import show_measurement, show_serving, show_verdict
from jobs.reporting.console import counted, say
from jobs.reporting.report import write_report
from jobs.reporting.samples import read_samples
from jobs.reporting.serving import LoggedRequests
from jobs.reporting.summary import Measured, RunSummary, time_spent
from jobs.reporting.tracking import RunLog
from jobs.training.run import Run
from jobs.training.workers import Workers
from pipeline.files import write_json
from pipeline.serving.figures import Measurement
from pipeline.serving.folder import drafter_with, weights_digest
from pipeline.serving.pair import Pair, ServingBudget
from pipeline.training.checkpoint import Checkpoint, RunState


@dataclass(frozen=True)
class Result:
    summary: RunSummary
    measured: Measurement | None
    pair: Pair
    card: Path
    report: Path
    advice: str


def export_drafter(run: Run, final: Checkpoint) -> None:
    job = run.job
    pair = pair_of_run(final.state, job.settings, job.target, run.folder / "draft")
    drafter = drafter_with(job.identity.drafter, final.weights())
    if pair.draft_vocabulary is not None:
        keep_frequent_tokens(drafter, pair.draft_vocabulary, job.target, run.record.data.token_counts(job.target))
    gguf = gguf_target(job.settings, job.target) if pair.target_gguf else None
    write_export(run.folder / "draft", drafter, final.state.dtype, pair, job.target, gguf=gguf)


def measure_export(run: Run, state: RunState, budget: ServingBudget, workers: Workers) -> Measurement:
    job = run.job
    folder = run.folder / "draft"
    ours = Candidate(Draft(str(folder)), pair_of_run(state, job.settings, job.target, folder))
    setup = MeasurementSetup(
        job.settings, job.target, ours, run.others, run.prompts.sets, run.prompts.is_trained_on, weights_digest(folder)
    )
    return evaluate(setup, budget, workers.places, workers.capturers, run.reader, run.folder / "eval")


def report_run(
    run: Run, log: RunLog, state: RunState, measured: Measurement | None, unchecked: str | None, budget: ServingBudget
) -> Result:
    """Write the model card, summary.json and report.html."""
    settings = run.job.settings
    folder = run.folder
    pair = replace(pair_of_run(state, settings, run.job.target, folder / "draft"), budget=budget)
    metrics = log.metrics.read()
    spent = time_spent(metrics, on_gpus=run.job.layout.device == "cuda", is_cached=bool(settings.cache.budget_gb))
    summary = RunSummary(
        **asdict(spent),
        **{one.name: getattr(measured, one.name) for one in fields(Measured) if measured},
        steps=state.step,
        skipped_steps=state.skipped_steps,
        train_samples=run.sampler.epoch_samples,
        whole_time=log.tracker.clock.read(),
        data=run.record.data.use,
        logged_requests=LoggedRequests.of(own.tally for own in run.record.data.prepared),
        start_up_check=unchecked,
        serving=budget,
    )
    write_json(folder / "summary.json", asdict(summary))
    card = write_model_card(pair, folder / "draft", read_findings(folder, pair, folder / "draft"))

    samples = []
    if measured is not None and settings.report.prompts:
        samples = read_samples(folder / "eval" / "generations.jsonl", run.reader.chat.tokenizer)
    scores = log.scores.read()
    epochs = state.step * settings.train.batch_size / summary.train_samples
    advice = training_advice(scores, epochs, is_unseen=not summary.prompts_trained_on)
    report = write_report(
        folder,
        state,
        pair,
        settings=masked(values_of(settings)),
        metrics=metrics,
        scores=scores,
        advice=advice,
        scored_on=run.prompts.description,
        spent=summary,
        hardware=f"{counted(run.job.layout.gpus, 'GPU')} ({budget.card})" if budget.card else "the CPU",
        measured=measured,
        samples=samples,
    )
    log.tracker.result(measured, report)
    return Result(summary, measured, pair, card, report, advice)


def publish(result: Result, export: ExportSettings) -> None:
    """Say how the run went, and upload the drafter if that is asked for. This needs no actors."""
    say(f"\n{result.summary.verdict}\nThe report is {result.report}")
    if result.measured is not None:
        show_measurement(result.measured)
    say("\n  ".join([result.summary.data.sentence, *result.summary.data.reasons]))
    show_serving(result.pair, result.card, result.measured)
    show_verdict(result.measured, result.pair, result.summary.logged_requests, result.advice)
    check_push(export, result.pair.origin)  # again, since a run takes hours
    push(export, result.pair, result.card.parent, run=result.report.parent)
