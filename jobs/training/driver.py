"""One job of a run: start its actors, train, and then export, measure and report."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch

from actors.engines.protocol import Draft
from actors.evaluator import Evaluator
from actors.runtime.actor import Actor
from actors.runtime.placement import check_store
from actors.runtime.pool import Pool
from actors.target_worker import CacheSetup, TargetWorker
from actors.trainer import TrainerSetup
from actors.trainer_group import TrainerGroup
from jobs.cluster.layout import Layout, open_layout
from jobs.config.schema import Settings
from jobs.config.secrets import masked
from jobs.config.values import values_of
from jobs.evaluation.measure import Measurement, evaluate
from jobs.exporting.hub import push
from jobs.exporting.vocabulary import keep_frequent_tokens
from jobs.folders.outputs import HELD_OUT_ANSWERS
from jobs.folders.paths import lasting_path
from jobs.inputs.prompts import decode_options
from jobs.reporting.closing import show_measurement, show_serving
from jobs.reporting.console import say
from jobs.reporting.metrics import SCORE_FIELDS, STEP_FIELDS, StepLog, time_spent
from jobs.reporting.report import read_samples, write_report
from jobs.reporting.tracking import Tracker
from jobs.training.held_out import Scores
from jobs.training.loop import Loop
from jobs.training.resume import lasting_run_id, rewind_logs
from jobs.training.run import Run
from jobs.training.sizing import warn_of_idle_gpus
from jobs.training.stopping import Stopper
from jobs.training.walk import Walk, held_out_answers
from pipeline.data.prepared import MASK_RULES
from pipeline.files import cache_home, write_json
from pipeline.hub import pinned_commits
from pipeline.serving.card import write_model_card
from pipeline.serving.folder import drafter_with, weights_digest, write_drafter
from pipeline.serving.pair import Pair
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState


class Driver:
    def __init__(
        self, settings: Settings, run: Run, folder: Path, checkpoints: Checkpoints, on_phase: Callable[[str], None]
    ) -> None:
        self._on_phase = on_phase
        self._settings = settings
        self._run = run
        self._folder = folder
        self._checkpoints = checkpoints
        self._target = run.initialisation.target
        self._config = run.initialisation.config
        self._shown_settings = masked(values_of(settings))
        self._metrics = StepLog(folder / "metrics.jsonl", STEP_FIELDS)
        self._history = StepLog(folder / "eval" / "history.jsonl", SCORE_FIELDS)
        self._stopper = Stopper()
        self._is_scored = bool(run.prompts.sets) and 0 < settings.eval.every < run.steps

    def finish_run(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Go from the checkpoint, or from the start, to the run's summary."""
        settings = self._settings
        step = checkpoint.state.step if checkpoint else 0
        run_id = lasting_run_id(self._folder, checkpoint.state if checkpoint else None)
        rewind_logs(self._metrics, self._history, step)
        with ExitStack() as stack:
            layout = self._open_layout(stack, checkpoint)
            warn_of_idle_gpus(layout)
            stack.enter_context(self._stopper.listening())
            window = self._stream_window(layout)
            capturers = stack.enter_context(self._start_capturers(layout))
            evaluators = stack.enter_context(self._start_evaluators(layout)) if layout.evaluators else None
            tracker = stack.enter_context(Tracker(settings.wandb, self._folder, run_id, self._shown_settings))
            scores = Scores(self._run.prompts, settings.eval.every, self._checkpoints, self._history, tracker)
            if evaluators is None and self._is_scored and step < self._run.steps:
                scores.start_walking(self._walk(capturers))
            checks = capturers.on_every_start(TargetWorker.check_capture)
            if 0 < layout.capturers[0].gpus < 1:  # an engine measures the free memory, which must hold still meanwhile
                capturers.result(checks[0])
            if evaluators is not None:
                scores.start_evaluator(evaluators, step)

            loop = Loop(
                plan=self._run.plan,
                steps=self._run.steps,
                schedule=settings.schedule,
                train=settings.train,
                beginning=self._beginning(run_id, layout.hardware.dtype),
                folder=self._folder,
                start_trainers=lambda: self._start_trainers(layout),
                max_restarts=settings.cluster.max_restarts,
                capturers=capturers,
                window=window,
                checkpoints=self._checkpoints,
                metrics=self._metrics,
                tracker=tracker,
                scores=scores,
                stopper=self._stopper,
            )
            final = loop.run(checkpoint)
            self._on_phase("export")
            pair = Pair.of_run(final.state, settings.export.draft_vocabulary)
            card = self._export(final, pair)
            scores.submit(final)
            scores.collect(wait=True)
            self._checkpoints.prune(self._run.steps, settings.train.keep_checkpoints)

            self._on_phase("evaluate")
            measured = self._measure(capturers)
            if measured is not None:
                card = write_model_card(pair, self._folder / "draft", measured)
            summary = self._summarise(final.state, measured, on_gpus=layout.hardware.device == "cuda")
            report = self._report(final.state, pair, summary, measured)
            tracker.result(measured, report)

        say(f"\n{summary['verdict']}\nThe report is {report}")
        if measured is not None:
            show_measurement(measured)
        show_serving(pair, card)
        push(settings.export, pair, card.parent, measured)
        return summary

    def _open_layout(self, stack: ExitStack, checkpoint: Checkpoint | None) -> Layout:
        settings = self._settings
        cluster = settings.cluster
        if checkpoint is not None:
            cluster = replace(cluster, dtype=cast(Any, checkpoint.state.dtype))
        return stack.enter_context(
            open_layout(
                cluster,
                settings.target,
                self._folder,
                training=True,
                scoring=self._is_scored,
                drafter=self._config,
                while_waiting=self._stopper.check,
            )
        )

    def _stream_window(self, layout: Layout) -> int:
        """Return the micro-batches in flight. By default each actor has one in hand and one waiting."""
        cluster = self._settings.cluster
        train = self._settings.train
        longest = self._run.longest_sample
        window = cluster.window or 2 * (cluster.trainers + cluster.capturers)
        tokens = min(max(train.row_tokens, longest), train.batch_size * longest)
        dtype = layout.hardware.dtype
        token_bytes = (len(self._config.taps) + 1) * self._config.hidden_size * getattr(torch, dtype).itemsize
        check_store(tokens * token_bytes, window, layout.capturers, layout.trainers)
        return window

    def _start_capturers(self, layout: Layout) -> Pool[TargetWorker]:
        chosen = self._settings.cache
        cache = None
        if chosen.budget_gb:
            folder = lasting_path(chosen.dir) if chosen.dir else cache_home() / "features"
            cache = CacheSetup(folder, int(chosen.budget_gb * 1e9))
        return layout.target_pool(
            self._target,
            self._settings.decode.most_requests,
            drafter=self._config,
            capture_requests=self._run.plan.most_samples(),
            cache=cache,
        )

    def _walk(self, capturers: Pool[TargetWorker]) -> Walk:
        requests = self._run.prompts.requests
        options = decode_options(self._settings.decode)
        answers = held_out_answers(capturers, self._target, requests, options, self._folder / HELD_OUT_ANSWERS)
        return Walk(capturers, requests, answers, options.sampling.greedy)

    def _start_evaluators(self, layout: Layout) -> Pool[Evaluator]:
        requests = self._run.prompts.requests
        options = decode_options(self._settings.decode)
        return Pool(
            layout.evaluators,
            layout.supervision,
            lambda place: Actor(place, Evaluator, self._target, self._config.taps, requests, options),
        )

    def _start_trainers(self, layout: Layout) -> TrainerGroup:
        train = self._settings.train
        setup = TrainerSetup(
            initialisation=self._run.initialisation,
            betas=train.betas,
            weight_decay=train.weight_decay,
            clip=train.clip,
            activation_checkpointing=train.activation_checkpointing,
            compile=train.compile,
            frequent_tokens=self._run.frequent_tokens,
        )
        return TrainerGroup(layout.trainers, layout.supervision.timeout, setup)

    def _beginning(self, run_id: str, dtype: str) -> RunState:
        return RunState(
            step=0,
            skipped_steps=0,
            skipped_in_a_row=0,
            run_id=run_id,
            target_path=self._target.path,
            target_type=self._target.model_type,
            dtype=dtype,
            identity=self._run.identity,
            drafter_kind=self._config.kind,
            drafter=asdict(self._config),
            tensor_parallel=self._settings.target.tensor_parallel,
            trust_remote_code=self._target.trust_remote_code,
            target_architecture=self._target.architecture,
            data_rules=self._run.data_rules,
            defaults_version=self._run.defaults_version,
            mask_rules=MASK_RULES,
            date=self._run.reader.chat.date,
            kept_steps=self._run.kept_steps,
            target_commit=self._target.files.commit,
            commits=pinned_commits(),
        )

    def _export(self, final: Checkpoint, pair: Pair) -> Path:
        folder = self._folder / "draft"
        drafter = drafter_with(self._config, final.weights())
        if pair.draft_vocabulary is not None:
            keep_frequent_tokens(drafter, pair.draft_vocabulary, self._target, self._run.token_counts)
        write_drafter(folder, drafter, getattr(torch, final.state.dtype), pair)
        return write_model_card(pair, folder)

    def _measure(self, capturers: Pool[TargetWorker]) -> dict[str, Any] | None:
        prompts = self._run.prompts
        if not prompts.sets:
            return None
        measurement = Measurement(
            target_path=self._target.path,
            draft=Draft(str(self._folder / "draft")),
            sets=prompts.sets,
            engine=self._settings.target.engine,
            decode=self._settings.decode,
            drafter_share=len(self._config.layer_types) / self._target.depth,
            prompts_trained_on=prompts.trained_on,
            weights_sha256=weights_digest(self._folder / "draft"),
        )
        return evaluate(measurement, capturers, self._run.reader, self._folder / "eval")

    def _summarise(self, state: RunState, measured: dict[str, Any] | None, on_gpus: bool) -> dict[str, Any]:
        summary = {
            "steps": state.step,
            "skipped_steps": state.skipped_steps,
            "train_samples": self._run.plan.epoch_samples,
            **time_spent(self._metrics.read(), on_gpus),
            "accept_length": measured["accept_length"] if measured else None,
            "accept_length_interval": measured["accept_length_interval"] if measured else None,
            "prompts_trained_on": measured["prompts_trained_on"] if measured else None,
            "speed": measured["speed"] if measured else [],
        }
        write_json(self._folder / "summary.json", summary)
        return summary

    def _report(self, state: RunState, pair: Pair, summary: dict[str, Any], measured: dict[str, Any] | None) -> Path:
        samples = []
        if measured is not None and self._settings.report.prompts:
            samples = read_samples(self._folder / "eval" / "generations.jsonl", self._run.reader.chat.tokenizer)
        return write_report(
            self._folder,
            state,
            pair,
            settings=self._shown_settings,
            metrics=self._metrics.read(),
            scores=self._history.read(),
            scored_on=self._run.prompts.description,
            spent=summary,
            measured=measured,
            samples=samples,
        )
