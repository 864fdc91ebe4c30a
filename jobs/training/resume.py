"""Going on with a run: its record decides, and what the user gives again must agree with it."""

from contextlib import suppress
from dataclasses import replace

from jobs.config.keeping import as_begun, refuse_changes
from jobs.config.loading import Invocation
from jobs.config.schema import Settings
from jobs.config.values import Values
from jobs.migrations.records import prepared_for_run, rebuilt_record, sources_of_run
from jobs.reporting.console import say, warn
from jobs.training.beginning import DATA, INIT_FROM, TARGET, files_digest, weights_fingerprint
from jobs.training.record import RunRecord, read_record, tokens_fingerprint, write_record
from pipeline.errors import UserError
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState


def resumed(invocation: Invocation, target: TargetSpec, state: RunState) -> tuple[Settings, RunRecord]:
    """Return the settings to go on with from this state, and the run's record."""
    folder = invocation.folder
    stored = read_record(folder, state.run_id)
    record = stored or rebuilt_record(invocation, target, state)
    settings, warnings = as_begun(invocation, record.kept)

    dtype = state.dtype if settings.cluster.dtype in (None, "auto") else settings.cluster.dtype
    found: Values = {TARGET: target.fingerprint[:16], "cluster.dtype": dtype}
    if INIT_FROM in invocation.written.keys:
        found[INIT_FROM] = record.beginning.identity[INIT_FROM] or settings.train.init_from
        with suppress(UserError):  # a run that began from it no longer needs it
            found[INIT_FROM] = weights_fingerprint(settings.train.init_from)
    if "data.path" in invocation.written.keys:
        found[DATA] = _data_fingerprint(settings, target, record)
    refuse_changes(folder, {**record.beginning.identity, "cluster.dtype": state.dtype}, found)

    for warning in warnings:
        warn(warning)
    if stored is None:
        write_record(replace(record, choices=invocation.written.choices), folder)
    return settings, record


def _data_fingerprint(settings: Settings, target: TargetSpec, record: RunRecord) -> str:
    """Tokenise only files that are not those that the run read."""
    try:
        sources = sources_of_run(settings, record.beginning)
        is_same = files_digest(sources) == record.data.sources
    except UserError:
        say("data.path cannot be read, so the run goes on with the data that it has stored.")
        return record.data.fingerprint
    if is_same:
        return record.data.fingerprint
    return tokens_fingerprint(prepared_for_run(settings.data, target, sources, record.beginning))
