"""`blockdraft build`: plan, have the target answer the prompts, train on the answers, export and measure.

Each phase is the command of that name, in the same folder, and so resumes as that command does.
"""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actors.runtime.cluster import connected
from actors.runtime.draining import NodeDrained
from jobs.cluster.moving import wait_for_room
from jobs.cluster.places import gpus_at_hand
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import DataSettings, Settings
from jobs.config.validation import with_values
from jobs.config.values import input_paths
from jobs.evaluation.free_gain import lookup_on_answers
from jobs.folders.outputs import ANSWERS, has_begun
from jobs.folders.ownership import check_free, owned
from jobs.inputs.answer_settings import keeping_as_begun
from jobs.inputs.server import meet_server, within
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.launch.cli import main
from jobs.migrations.checkpoints import reads_prompts_as_today
from jobs.planning.account import Account, duration, read_account, revise_plan, write_plan
from jobs.planning.choices import Choices
from jobs.planning.planner import make_plan
from jobs.planning.pricing import open_choices, open_pricer
from jobs.planning.timekeeper import Timekeeper, reopened
from jobs.regenerate import Answering
from jobs.reporting.console import counted, say
from jobs.reporting.outcome import report_loss
from jobs.reporting.tracking import Tracker
from jobs.resolving.job import DataSize
from jobs.training.beginning import leave_run_id, require_inputs, run_id_in
from jobs.training.checks import LEAST_DATA, check_run
from jobs.training.driver import Driver
from jobs.training.finishing import publish
from jobs.training.run import Run, open_run
from jobs.training.splitting import require_unmeasured
from pipeline.errors import UserError, require
from pipeline.training.checkpoint import Checkpoints

PHASES = ("plan", "regenerate", "train", "export", "evaluate")


def run(invocation: Invocation) -> dict[str, Any]:
    with Tracker(invocation) as tracker:
        return _build(keeping_as_begun(invocation), tracker)


def _build(invocation: Invocation, tracker: Tracker) -> dict[str, Any]:
    began = time.monotonic()
    folder = invocation.folder
    if not has_begun(folder):
        require_inputs(invocation.settings, "build")
    require(
        invocation.settings.data.weights is None,
        "build joins the answers of all sources, so data.weights would be lost. Run regenerate for each, then train.",
    )
    for command in ("regenerate", "train"):
        check_free(folder, command, input_paths(invocation.settings))
    longest_request = None if has_begun(folder) else meet_server(invocation.settings)
    _announce("plan", {}, tracker)
    planned, account, expected = _plan(invocation)
    planned = within(longest_request, planned, invocation)
    hours = account.hours
    has_trained = bool(Checkpoints(folder / "checkpoints").steps())
    keeper = None
    if planned.plan.hours and not has_trained:
        check_free(folder, "plan", {})
        keeper = Timekeeper(invocation, account, began)
    are_answers_final = has_trained and (folder / ANSWERS).exists()

    with gpus_at_hand(planned, trains=True) as gpus:
        if are_answers_final and reads_prompts_as_today(folder) and _has_prompts(planned.data, folder):
            Answering(replace(invocation, settings=planned), gpus).check_unchanged()
        if not has_trained:
            training = replace(invocation, settings=_on_answers(planned, folder))
            checked = check_run(training, gpus, data=expected, eval_reading=planned.data)
            require_unmeasured(planned.data, folder, checked.reader, checked.sets)
        if not has_begun(folder):
            save_config(planned, folder, "build")
        with connected(planned.cluster.address, planned.cluster.store_gb, report_loss):
            if not has_trained:
                with owned(folder, "train", {}):
                    tracker.start(leave_run_id(folder, run_id_in(folder)), planned, checked.job.target.source.commit)
            _announce("regenerate", hours, tracker)
            unanswered: dict[str, int] = {}
            if are_answers_final:
                say("The drafter has begun to train on the answers, so they stay as they are.")
            elif not has_trained or _has_prompts(planned.data, folder):
                try:
                    with owned(folder, "regenerate", {}):
                        planned, unanswered = _answer(replace(invocation, settings=planned), gpus, keeper, tracker)
                except NodeDrained as drained:
                    if has_begun(folder) and not has_trained:  # it keeps its plan, and first checks that training fits
                        wait_for_room(drained, checked.job.layout.requests, planned.cluster.timeout)
                    raise
            if keeper is not None:
                planned = _revised(planned, keeper.fit_training(_on_answers(planned, folder)), keeper, folder)
                hours = keeper.account.hours
            with owned(folder, "train", {}):
                training = replace(invocation, settings=_on_answers(planned, folder))
                opened = open_run(training, gpus, unanswered, eval_reading=planned.data)
                # Only now is it known that the settings continue what the folder holds.
                save_config(replace(opened.job.settings, data=planned.data), folder, "build")
                if opened.checkpoint is None:
                    _say_what_is_free(opened, tracker)
                _announce("train", hours, tracker)
                with Driver(opened, tracker) as driver:
                    final = driver.train()
                    _announce("export", hours, tracker)
                    driver.export(final)
                    _announce("evaluate", hours, tracker)
                    result = driver.measure_and_report(final)
    publish(result, planned.export)
    return asdict(result.summary)


def _plan(invocation: Invocation) -> tuple[Settings, Account, DataSize]:
    """Return the settings with the plan's choices, its account, and the data that it expects."""
    settings = invocation.settings
    folder = invocation.folder
    account = read_account(folder)
    if account and has_begun(folder):
        say("Going on with the plan that this build began with.")
        return with_values(settings, open_choices(account.chosen, settings, invocation.given)), account, LEAST_DATA
    if account and settings.plan.hours:
        invocation = reopened(invocation, account)
    pricer = open_pricer(invocation.settings, invocation.given, folder, will_run=True)
    plan = make_plan(pricer)
    with owned(folder, "plan", {}):
        account = write_plan(pricer, plan, folder, will_run=True)
    require(account.fits, account.misfit)
    return plan.settings, account, plan.estimate.job.identity.data


def _answer(
    invocation: Invocation, gpus: int, keeper: Timekeeper | None, tracker: Tracker
) -> tuple[Settings, dict[str, int]]:
    """Return the settings, with a lower data.limit if the time ran out, and the records left out for each reason."""
    settings = invocation.settings
    answering = Answering(invocation, gpus, tracker.answered)
    if keeper is None:
        answering.answer(will_train=True)
        return settings, answering.finish().skipped_by_reason
    if limit := answering.answer(will_train=True, is_enough=keeper.start_answering(settings, answering.share_left)):
        settings = _revised(settings, keeper.stop_answering(limit), keeper, invocation.folder)
        answering = Answering(replace(invocation, settings=settings), gpus, tracker.answered)
        answering.answer(will_train=True)  # what was history in a longer log may be a record's own turn now
    return settings, answering.finish().skipped_by_reason | keeper.left_out(settings, answering.records_read)


def _revised(settings: Settings, changes: Choices, keeper: Timekeeper, folder: Path) -> Settings:
    settings = with_values(settings, changes)
    with owned(folder, "plan", {}):
        revise_plan(keeper.account, folder)
    save_config(settings, folder, "build")
    return settings


def _on_answers(settings: Settings, folder: Path) -> Settings:
    """Keep how samples are made, and drop how the prompts were read. An answer too short to use is only counted.

    Kept replies are first tokenised by training, so data.max_skipped holds for them there.
    """
    usual = DataSettings()
    reading = {name: getattr(usual, name) for name in ("config", "split", "revision", "limit", "columns")}
    allowed = settings.data.max_skipped if settings.regenerate.keep_replies else 1.0
    return replace(settings, data=replace(settings.data, path=str(folder / ANSWERS), max_skipped=allowed, **reading))


def _has_prompts(data: DataSettings, folder: Path) -> bool:
    try:
        return bool(data_sources(data, "prompts.jsonl", outputs_but_answers(folder)))
    except UserError:
        say("data.path cannot be read, so the build goes on with the answers that it has.")
        return False


def _say_what_is_free(run: Run, tracker: Tracker) -> None:
    proposals = run.job.identity.drafter.proposals
    length = lookup_on_answers(run.record.data.prepared, proposals).accept_length
    say(
        f"Lookup, which needs no training, has an accepted length of {length:.2f} on these answers, with "
        f"{counted(proposals, 'proposal')}. The drafter has to beat that."
    )
    tracker.note({"answering/lookup_accept_length": length})


def _announce(phase: str, hours: dict[str, float], tracker: Tracker) -> None:
    number = PHASES.index(phase)
    left = sum(hours.get(name, 0) for name in PHASES[number:])
    estimate = f" By the plan, this and the rest take {duration(left)}." if left else ""
    say(f"\nPhase {number + 1} of {len(PHASES)}: {phase}.{estimate}")
    tracker.note({"phase": phase, **{f"plan/{name}_hours": value for name, value in hours.items()}})


if __name__ == "__main__":
    main("build")
