"""One job of a run. Open the driver to start its actors, and call its phases in turn."""

from contextlib import ExitStack
from typing import Any, Self

from actors.target_worker import TargetWorker
from jobs.evaluation.gguf_arms import with_gguf_flags
from jobs.folders.outputs import HELD_OUT_ANSWERS
from jobs.inputs.gguf import gguf_server
from jobs.inputs.prompts import decode_options
from jobs.reporting.console import say
from jobs.reporting.metrics import rewound_logs
from jobs.reporting.tracking import RunLog, Tracker
from jobs.training.checkpointer import Checkpointer
from jobs.training.finishing import Result, export_drafter, measure_export, report_run
from jobs.training.held_out import Scores
from jobs.training.loop import Loop
from jobs.training.run import Run
from jobs.training.scorers import EvaluatorScorer, Scorer, TrainerScorer
from jobs.training.stopping import StopRequested
from jobs.training.workers import open_workers
from pipeline.training.checkpoint import Checkpoint


class Driver:
    def __init__(self, run: Run, tracker: Tracker) -> None:
        self._run = run
        self._tracker = tracker
        self._settings = run.job.settings
        self._steps = run.job.identity.steps
        self._step = run.checkpoint.state.step if run.checkpoint else 0

    def __enter__(self) -> Self:
        run = self._run
        settings = self._settings
        run.store()
        say(f"Writing to {run.folder}")
        metrics, history = rewound_logs(run.folder, self._step)
        self._tracker.start(run.beginning.run_id, settings, run.job.target.source.commit)
        self._tracker.follow(metrics, history, run.prompts.section)
        self._log = RunLog(metrics, history, self._tracker)
        with ExitStack() as stack:
            stack.push(self._say_if_stopped)
            self._workers = stack.enter_context(open_workers(run))
            scorer = self._start_capturing_and_scoring()
            self._scores = Scores(scorer, settings.eval.every, run.prompts, run.checkpoints, self._log)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def train(self) -> Checkpoint:
        """Go from the checkpoint, or from the start, to the last step."""
        run = self._run
        self._scores.catch_up(self._step)
        checkpointer = Checkpointer(
            run.checkpoints,
            self._settings.train,
            self._steps,
            self._scores,
            self._log,
            self._workers.stopper,
            run.checkpoint,
        )
        return Loop(self._settings, run.sampler, self._steps, self._workers, checkpointer, self._log).run(run.beginning)

    def export(self, final: Checkpoint) -> None:
        """Write the drafter to draft/, and only then wait for the last score."""
        export_drafter(self._run, final)
        self._scores.after_save(final)
        self._scores.collect(wait=True)
        self._run.checkpoints.prune(self._steps, self._settings.train.keep_checkpoints)

    def measure_and_report(self, final: Checkpoint) -> Result:
        run = self._run
        pool = self._workers.capturers
        unchecked = pool.finding(TargetWorker.check_capture)
        budget = pool.result(pool.submit(TargetWorker.serving_budget, run.job.identity.drafter))
        if gguf_server(self._settings):
            budget = with_gguf_flags(budget, self._settings, self._workers.places.capturers[0].hardware.threads)
        measured = measure_export(run, final.state, budget, self._workers) if run.prompts.sets else None
        return report_run(run, self._log, final.state, measured, unchecked, budget)

    def _start_capturing_and_scoring(self) -> Scorer | None:
        """The target answers the held-out prompts before it begins to capture, and an evaluator loads it after."""
        run = self._run
        capturers = self._workers.capturers
        evaluators = self._workers.evaluators
        scorer = None
        if evaluators is None and run.job.is_scored and self._step < self._steps:
            options = decode_options(self._settings.decode)
            scorer = TrainerScorer(
                capturers, run.job.target, run.prompts.requests, options, run.folder / HELD_OUT_ANSWERS
            )
        checks = capturers.on_every_start(TargetWorker.check_capture)
        if run.job.layout.shares_gpu:  # an engine measures the free memory, which must hold still meanwhile
            capturers.result(checks[0])
        return scorer if evaluators is None else EvaluatorScorer(evaluators)

    def _say_if_stopped(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StopRequested):
            saved = self._run.checkpoints.steps()
            progress = f"Saved up to step {saved[-1]}" if saved else "No step was finished"
            say(f"{progress}. Run the same command to resume.")
