"""`blockdraft train`: train a drafter, export it, and measure it by real decoding."""

import secrets
from contextlib import ExitStack
from dataclasses import asdict

from actors.capturer import CacheSetup
from actors.engine import Draft
from actors.evaluator import Evaluator
from actors.pool import Pool
from jobs.cli import main
from jobs.console import say, warn
from jobs.driver import Driver, stream_window
from jobs.evaluation import evaluate, show_summary
from jobs.export import show_serving
from jobs.held_out import HeldOutScores
from jobs.inputs import decode_options
from jobs.layout import Layout, open_layout
from jobs.metrics import StepLog, time_spent
from jobs.outputs import lasting_path, output_dir, owned
from jobs.planning import Run, plan_run
from jobs.report import write_report
from jobs.settings import Settings
from jobs.stopping import Stopper, StopRequested
from jobs.tracking import Tracker
from pipeline.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.export import export, write_model_card
from pipeline.files import cache_home, replacing, write_json
from pipeline.target.fingerprint import target_fingerprint


def _beginning(run: Run, dtype: str, checkpoint: Checkpoint | None) -> RunState:
    """The state at step 0. A job that is killed before its first checkpoint still goes on in the same W&B run."""
    note, (config, target) = run.folder / ".run-id", (run.start.config, run.start.target)
    run_id = checkpoint.state.run_id if checkpoint else note.read_text() if note.exists() else secrets.token_hex(6)
    with replacing(note) as file:
        file.write_text(run_id)
    return RunState(
        0,
        0,
        0,
        run_id,
        target.path,
        target.model_type,
        dtype,
        run.identity,
        config.kind,
        asdict(config),
        run.settings.target.tensor_parallel,
        target.trust_remote_code,
    )


def _feature_cache(run: Run) -> CacheSetup | None:
    cache = run.settings.cache
    if not cache.budget_gb:
        return None
    folder = lasting_path(cache.dir) if cache.dir else cache_home() / "features"
    return CacheSetup(folder, int(cache.budget_gb * 1e9), target_fingerprint(run.start.target))


def _evaluators(run: Run, layout: Layout, stopper: Stopper) -> Pool:
    requests = [request for requests in run.held_out.values() for request in requests]
    arguments = (run.start.target, run.start.config.taps, requests, decode_options(run.settings.decode))
    return Pool(layout.evaluators, layout.supervision(stopper.check), Evaluator, *arguments)


def _train(run: Run, checkpoints: Checkpoints, checkpoint: Checkpoint | None) -> None:
    settings, folder, stopper = run.settings, run.folder, Stopper()
    scoring = bool(run.held_out) and 0 < settings.eval.every < run.steps
    with ExitStack() as stack:
        layout = stack.enter_context(open_layout(settings, folder, training=True, evaluating=scoring))
        stack.enter_context(stopper.listening())
        dtype = layout.trainers[0].hardware.dtype
        if checkpoint is not None:
            run.check_continues(checkpoint.state, dtype)
        if scoring and not layout.evaluators:
            say("Checkpoints are not scored during training. Set cluster.evaluator_gpus=1 to give that a GPU.")
        window, beginning = stream_window(run, dtype), _beginning(run, dtype, checkpoint)

        target, taps = run.start.target, run.start.config.taps
        capturers = stack.enter_context(
            layout.target_pool(target, taps, _feature_cache(run), stopper.check, run.plan.most_samples())
        )
        capturers.on_every_start("check_capture")
        tracker = stack.enter_context(Tracker(settings, folder, beginning.run_id))
        history = StepLog(folder / "eval" / "history.jsonl")
        history.rewind(checkpoint.state.step if checkpoint else 0)
        evaluators = stack.enter_context(_evaluators(run, layout, stopper)) if layout.evaluators else None
        scores = HeldOutScores(evaluators, checkpoints, history, tracker)
        scores.try_evaluator()
        scores.catch_up(checkpoint.state.step if checkpoint else 0, settings.eval.every)

        driver = Driver(run, beginning, layout.trainers, window, capturers, checkpoints, tracker, scores, stopper)
        checkpoint = driver.train(checkpoint)
        export(checkpoint, folder / "draft")
        scores.submit(checkpoint)
        scores.collect(wait=True)
        checkpoints.prune(run.steps, settings.train.keep_checkpoints)

        measured = None
        if run.held_out:
            measured = evaluate(
                settings, capturers, run.chat, Draft(str(folder / "draft")), run.held_out, folder / "eval"
            )
            write_model_card(checkpoint, folder / "draft", measured)
        spent = time_spent(tracker.metrics.rows())
        figures = {"steps": run.steps, "skipped_steps": checkpoint.state.skipped_steps, **spent}
        write_json(folder / "summary.json", {**figures, "accept_length": measured and measured["accept_length"]})
        tracker.result(measured, write_report(run, checkpoint, tracker.metrics.rows(), history.rows(), measured))

    say(f"\n{spent['verdict']}\nThe report is {folder / 'report.html'}")
    if measured:
        show_summary(measured)
    show_serving(checkpoint, folder / "draft")


def run(settings: Settings) -> None:
    planned = plan_run(settings, output_dir(settings.output_dir, "train"))
    with owned(planned.folder):
        checkpoints = Checkpoints(planned.folder / "checkpoints")
        checkpoint = checkpoints.latest(warn)
        if checkpoint is not None:
            planned.check_continues(checkpoint.state, settings.cluster.dtype)
            say(f"Resuming from step {checkpoint.state.step} of {planned.steps}.")
        say(f"Writing to {planned.folder}")
        try:
            _train(planned, checkpoints, checkpoint)
        except StopRequested:
            say(f"Saved up to step {max(checkpoints.steps(), default=0)}. Run the same command to resume.")
            raise


if __name__ == "__main__":
    main("train")
