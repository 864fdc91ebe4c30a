"""One job of a run. Open the driver to start its actors, and call its phases in turn."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from actors.target_worker import TargetWorker
from jobs.config.saving import save_config
from jobs.config.schema import Settings
from jobs.config.secrets import masked
from jobs.config.values import values_of
from jobs.folders.outputs import HELD_OUT_ANSWERS
from jobs.inputs.prompts import decode_options
from jobs.reporting.console import say
from jobs.reporting.metrics import StepLog, StepMetrics
from jobs.reporting.tracking import RunLog, Tracker
from jobs.training.checkpointer import Checkpointer
from jobs.training.finishing import Result, export_drafter, measure_export, report_run
from jobs.training.held_out import Scores
from jobs.training.loop import Loop
from jobs.training.resume import lasting_run_id, rewind_logs
from jobs.training.run import Run
from jobs.training.scorers import EvaluatorScorer, Scorer, TrainerScorer
from jobs.training.stopping import StopRequested
from jobs.training.workers import open_workers
from pipeline.data.prepared import MASK_RULES
from pipeline.decoding.statistics import Score
from pipeline.hub import pinned_commits
from pipeline.serving.figures import Measurement
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState


class Driver:
    def __init__(self, settings: Settings, run: Run, folder: Path, checkpoint: Checkpoint | None) -> None:
        self._settings = settings
        self._run = run
        self._folder = folder
        self._checkpoint = checkpoint
        self._checkpoints = Checkpoints(folder / "checkpoints")
        self._step = checkpoint.state.step if checkpoint else 0
        self._is_scored = bool(run.prompts.sets) and 0 < settings.eval.every < run.steps

    def __enter__(self) -> Self:
        settings = self._settings
        state = self._checkpoint.state if self._checkpoint else None
        save_config(settings, self._folder, "train")
        say(f"Writing to {self._folder}")
        self._run_id = lasting_run_id(self._folder, state)
        metrics = StepLog(self._folder / "metrics.jsonl", StepMetrics)
        history = StepLog(self._folder / "eval" / "history.jsonl", Score)
        rewind_logs(metrics, history, self._step)
        with ExitStack() as stack:
            stack.push(self._say_if_stopped)
            workers = open_workers(settings, self._run, self._folder, state.dtype if state else None, self._is_scored)
            self._workers = stack.enter_context(workers)
            tracker = Tracker(settings.wandb, self._folder, self._run_id, masked(values_of(settings)))
            self._log = RunLog(metrics, history, stack.enter_context(tracker))
            scorer = self._start_capturing_and_scoring()
            self._scores = Scores(scorer, settings.eval.every, self._run.prompts, self._checkpoints, self._log)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def train(self) -> Checkpoint:
        """Go from the checkpoint, or from the start, to the last step."""
        settings = self._settings
        steps = self._run.steps
        self._scores.catch_up(self._step)
        checkpointer = Checkpointer(
            self._checkpoints, settings.train, steps, self._scores, self._log, self._workers.stopper, self._checkpoint
        )
        return Loop(settings, self._run.plan, steps, self._workers, checkpointer, self._log).run(self._beginning())

    def export(self, final: Checkpoint) -> None:
        """Write the drafter to draft/, and only then wait for the last score."""
        export_drafter(self._settings, self._run, self._folder, final)
        self._scores.after_save(final)
        self._scores.collect(wait=True)
        self._checkpoints.prune(self._run.steps, self._settings.train.keep_checkpoints)

    def measure(self) -> Measurement | None:
        return (
            measure_export(self._settings, self._run, self._folder, self._workers) if self._run.prompts.sets else None
        )

    def report(self, final: Checkpoint, measured: Measurement | None) -> Result:
        on_gpus = self._workers.hardware.device == "cuda"
        return report_run(self._settings, self._run, self._folder, self._log, final.state, measured, on_gpus)

    def _start_capturing_and_scoring(self) -> Scorer | None:
        """The target answers the held-out prompts before it begins to capture, and an evaluator loads it after."""
        run = self._run
        capturers = self._workers.capturers
        evaluators = self._workers.evaluators
        scorer = None
        if evaluators is None and self._is_scored and self._step < run.steps:
            options = decode_options(self._settings.decode)
            file = self._folder / HELD_OUT_ANSWERS
            scorer = TrainerScorer(capturers, run.initialisation.target, run.prompts.requests, options, file)
        checks = capturers.on_every_start(TargetWorker.check_capture)
        if 0 < capturers.placements[0].gpus < 1:  # an engine measures the free memory, which must hold still meanwhile
            capturers.result(checks[0])
        return scorer if evaluators is None else EvaluatorScorer(evaluators)

    def _say_if_stopped(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StopRequested):
            saved = self._checkpoints.steps()
            progress = f"Saved up to step {saved[-1]}" if saved else "No step was finished"
            say(f"{progress}. Run the same command to resume.")

    def _beginning(self) -> RunState:
        target = self._run.initialisation.target
        config = self._run.initialisation.config
        return RunState(
            step=0,
            skipped_steps=0,
            skipped_in_a_row=0,
            run_id=self._run_id,
            target_path=target.path,
            target_type=target.model_type,
            dtype=self._workers.hardware.dtype,
            identity=self._run.identity,
            drafter_kind=config.kind,
            drafter=asdict(config),
            tensor_parallel=self._settings.target.tensor_parallel,
            trust_remote_code=target.trust_remote_code,
            target_architecture=target.architecture,
            data_rules=self._run.data_rules,
            defaults_version=self._run.defaults_version,
            mask_rules=MASK_RULES,
            date=self._run.reader.chat.date,
            kept_steps=self._run.kept_steps,
            target_commit=target.files.commit,
            commits=pinned_commits(),
        )
